//! Imports an archive in one pass. Its manifests may come last, so whatever looks like a layer is
//! unpacked as soon as it has arrived, and what no image turns out to use is dropped.

mod catalog;
mod queue;

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::runtime::Handle;

use self::{
    catalog::{Found, Member, Members},
    queue::Queue,
};
use crate::{
    Image,
    archive::{self, Kind, Reader},
    cache::{Cache, Shelf, tag_key},
    digest::{Digest, Hasher},
    error::{Blame, Error, Result, malformed},
    limits,
    reference::Reference,
    shared::Shared,
    staging::{Source, Staging, parallelism},
    stream::{BUFFER_BYTES, Compression, EagerWriter, Inflated, for_each_chunk},
};

/// The name of an image that has none.
const UNNAMED: &str = "localhost/imported";

/// With `shared` it must be on a blocking thread of a runtime.
pub fn import(
    cache: &Cache,
    shared: Option<&Shared>,
    archive: impl Read,
    name: Option<&str>,
) -> Result<Vec<Arc<Image>>> {
    let name = name.map(str::parse::<Reference>).transpose()?;
    let staging = Staging::new(cache, if shared.is_some() { Source::Elsewhere } else { Source::Archive })?;
    let queue = Queue::default();
    let found = std::thread::scope(|scope| {
        for _ in 0..parallelism() {
            scope.spawn(|| queue.work(|blob| staging.unpack(blob).map(drop)));
        }
        let _closer = queue.close_on_drop();
        let found = receive(archive, &staging, &queue)
            .on_content("the archive")
            .and_then(|members| catalog::images(&members, &staging))
            .and_then(|found| check_name(name.as_ref(), &found).map(|()| found));
        match &found {
            Ok(found) => queue.retain(|blob| found.iter().any(|image| image.has_layer(blob))),
            Err(_) => staging.budget.cancel(),
        }
        found
    })?;
    if let Some(error) = queue.failure(|blob| found.iter().any(|image| image.has_layer(blob))) {
        return Err(error);
    }

    let (mut images, mut digests, mut tags) = (Vec::new(), Vec::new(), Vec::new());
    for image in found {
        let names = image.names(name.as_ref());
        let record = staging.add_image(&image.digests, &image.manifest, image.config)?;
        digests.push(record.digest);
        tags.extend(names.iter().map(|name| (name.clone(), record.digest)));
        let image = cache.image(names.first().map_or(UNNAMED, Reference::name), record);
        if !images.contains(&image) {
            images.push(image);
        }
    }
    match shared {
        Some(shared) => Handle::current().block_on(async {
            for digest in digests {
                shared.publish(digest, |blob| staging.blob(blob)).await?;
            }
            for (name, digest) in tags {
                shared.name(tag_key(&name), digest).await?;
            }
            Result::Ok(())
        })?,
        None => tags.iter().try_for_each(|(name, digest)| staging.add_tag(name, *digest))?,
    }
    staging.commit()?;
    Ok(images)
}

fn check_name(name: Option<&Reference>, found: &[Found]) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    if name.digest.is_some() {
        return Err(Error::Invalid("the name to import under takes no digest: leave out @sha256:...".into()));
    }
    let mut tagged = HashMap::new();
    for image in found {
        for name in image.names(Some(name)) {
            if *tagged.entry(name.to_string()).or_insert(image.digests[0]) != image.digests[0] {
                return Err(Error::Invalid(format!(
                    "the archive holds several images, and only one can be {name}: import it without a name"
                )));
            }
        }
    }
    Ok(())
}

/// Stores each file of the archive as a blob.
fn receive(archive: impl Read, staging: &Staging, queue: &Queue) -> io::Result<Members> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, Inflated::new(archive)?);
    let mut reader = Reader::new(&mut input);
    let mut members = Members::new();
    let mut entries = 0;
    while let Some(entry) = reader.next_entry()? {
        entries += 1;
        if entries > limits::ARCHIVE_FILES {
            return Err(malformed(format!(
                "it is over the limit of {} files; is it a file system rather than an image?",
                limits::ARCHIVE_FILES
            )));
        }
        let member = match entry.kind {
            Kind::File { size, .. } if size > limits::TOTAL_BYTES => {
                return Err(malformed(format!(
                    "{:?} is over the limit of {} bytes",
                    entry.path,
                    limits::TOTAL_BYTES
                )));
            }
            Kind::File { size, .. } => {
                let (digest, is_layer) = store(reader.contents(), size, staging)?;
                if let Some(stated) = stated_digest(&entry.path) {
                    stated.verify(digest, "a blob").map_err(|error| malformed(error.to_string()))?;
                }
                if is_layer {
                    queue.push(digest, size);
                }
                Member::Blob { digest, size }
            }
            Kind::HardLink(target) => Member::Link(target),
            Kind::Symlink(target) => {
                let directory = entry.path.parent().map(PathBuf::from).unwrap_or_default();
                Member::Link(archive::clean(&directory.join(target))?)
            }
            _ => continue,
        };
        members.insert(entry.path, member);
    }
    // Reading the padding lets the sender finish its write.
    io::copy(&mut input.take(limits::DOCUMENT_BYTES), &mut io::sink())?;
    Ok(members)
}

/// Returns the file's digest, and whether it begins as a layer does.
fn store(contents: &mut impl BufRead, size: u64, staging: &Staging) -> io::Result<(Digest, bool)> {
    let room = &staging.budget.room;
    room.ask(size)?;
    let file = File::create(staging.scratch_file())?;
    let mut writer = EagerWriter::new(&file, 0);
    let mut hasher = Hasher::default();
    let mut head = Vec::new();
    for_each_chunk(contents, size, |chunk| {
        head.extend(chunk.iter().take(512 - head.len()));
        hasher.update(chunk);
        room.ask(chunk.len() as u64)?;
        writer.write(chunk)
    })?;
    let digest = hasher.digest();
    fs::rename(staging.scratch_file(), staging.staged(Shelf::Blobs, digest))?;
    Ok((digest, Compression::of(&head) != Compression::None || archive::is_header(&head)))
}

fn stated_digest(path: &Path) -> Option<Digest> {
    Digest::from_hex(path.strip_prefix("blobs/sha256").ok()?.to_str()?)
}
