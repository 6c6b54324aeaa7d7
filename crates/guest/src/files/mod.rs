//! Files, as the container sees them. They are read and written as root, and new ones go to the user.

mod info;
pub mod place;
mod unpack;
mod watch;

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::frame::LARGEST_DATA;
use hibernal_archive::{Sink, pack};
use rustix::fs::OFlags;

pub use self::info::{list, stat, visit};
use self::place::{Occupant, Owner, Replacement, make_parents};
pub use self::watch::watch;
use crate::call::Call;
use crate::failure::{About, Code, Result};
use crate::proto::{
    Chunk, FileInfo, MakeDirectoryRequest, MoveFileRequest, ReadArchiveRequest, ReadFileRequest,
    RemoveFileRequest, WriteArchiveRequest, WriteFileRequest,
};
use crate::service::Service;
use crate::user::{Accounts, User};

fn locate<'a>(service: &'a Service, path: &[u8], user: &str) -> Result<(PathBuf, Cow<'a, User>)> {
    let user = service.container.user(user)?;
    Ok((service.container.locate(path, &user), user))
}

/// Opening anything else could wait for ever, and reading it might never end.
fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    match fs::metadata(path)? {
        found if found.is_file() => options.custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path),
        found if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::other("is not a regular file")),
    }
}

pub fn read(service: &Service, call: &Call, request: ReadFileRequest) -> Result {
    let (path, _) = locate(service, &request.path, &request.user)?;
    let mut file = open_regular(&path, File::options().read(true)).about(&path)?;
    if request.offset > 0 {
        file.seek(SeekFrom::Start(request.offset.unsigned_abs())).about(&path)?;
    }
    let mut file = file.take(if request.length > 0 { request.length.unsigned_abs() } else { u64::MAX });
    loop {
        let mut data = Vec::with_capacity(LARGEST_DATA);
        if (&mut file).take(LARGEST_DATA as u64).read_to_end(&mut data).about(&path)? == 0 {
            return Ok(());
        }
        call.send(&Chunk { data: data.into() })?;
    }
}

pub fn write(service: &Service, call: &Call, request: WriteFileRequest) -> Result<FileInfo> {
    let (path, user) = locate(service, &request.path, &request.user)?;
    let unfinished = || Code::InvalidArgument.because("the stream ended with no message marked `last`");
    let (first, second) = (call.receive()?, call.receive()?);
    if second.is_none() && !call.is_whole() {
        return Err(unfinished());
    }
    make_parents(&path, Owner::of(&user))?;
    let mode = Some(request.mode).filter(|mode| *mode != 0);
    // In place, where nothing can fail halfway, for the sake of hard links and of those who watch the file.
    let in_place = second.is_none() && request.attributes.is_empty();
    let mut new = Replacement::of_contents(&path, Owner::of(&user), mode, in_place).about(&path)?;
    for data in
        [first, second].into_iter().flatten().map(Ok).chain(std::iter::from_fn(|| call.receive().transpose()))
    {
        new.write_all(&data?).about(&path)?;
    }
    if !call.is_whole() {
        return Err(unfinished());
    }
    info::set_attributes(new.file(), &request.attributes).about(&path)?;
    new.commit().about(&path)?;
    info::describe(&path, &Accounts::read()).about(&path)
}

pub fn make_directory(service: &Service, _: &Call, request: MakeDirectoryRequest) -> Result<FileInfo> {
    let (path, user) = locate(service, &request.path, &request.user)?;
    make_parents(&path, Owner::of(&user))?;
    match place::make_directory(&path, Owner::of(&user)) {
        Err(_) if path.exists() && !path.is_dir() => Err(io::ErrorKind::NotADirectory).about(&path),
        made => made.and_then(|()| info::describe(&path, &Accounts::read())).about(&path),
    }
}

pub fn rename(service: &Service, _: &Call, request: MoveFileRequest) -> Result<FileInfo> {
    let (source, user) = locate(service, &request.path, &request.user)?;
    let destination = service.container.locate(&request.destination, &user);
    fs::symlink_metadata(&source).about(&source)?;
    make_parents(&destination, Owner::of(&user))?;
    relocate(&source, &destination, None, Occupant::Replace)?;
    info::describe(&destination, &Accounts::read()).about(&destination)
}

/// A rename, or from one volume to another a [`copy`] and a removal.
pub fn relocate(source: &Path, destination: &Path, owner: Option<Owner>, occupant: Occupant) -> Result {
    match place::rename(source, destination, occupant) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            copy(source, destination, owner, occupant)?;
            remove_all(source).about(source)
        }
        renamed => renamed.about(destination),
    }
}

struct Pipe(io::PipeWriter);

impl Sink for Pipe {
    const PIECE_BYTES: usize = LARGEST_DATA;

    fn send(&mut self, piece: Vec<u8>) -> io::Result<()> {
        self.0.write_all(&piece)
    }
}

/// The copy is made beside the destination, so that a failure loses neither. With no `owner`, entries keep
/// theirs.
pub fn copy(source: &Path, destination: &Path, owner: Option<Owner>, occupant: Occupant) -> Result {
    let (staged, (reader, writer)) = (place::beside(destination), io::pipe()?);
    let (parent, name) = (staged.parent().unwrap_or(&staged), staged.file_name().unwrap_or_default());
    let copied = std::thread::scope(|scope| {
        let packing =
            std::thread::Builder::new().spawn_scoped(scope, || pack(source, name.as_ref(), Pipe(writer)))?;
        let unpacked = unpack::unpack(io::BufReader::new(reader), parent, owner);
        // Whichever fails first makes the other fail too.
        match packing.join() {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => unpacked,
        }
    });
    let placed = copied.and_then(|()| place::rename(&staged, destination, occupant).about(destination));
    placed.inspect_err(|_| _ = remove_all(&staged))
}

pub fn remove(service: &Service, _: &Call, request: RemoveFileRequest) -> Result {
    let (path, _) = locate(service, &request.path, &request.user)?;
    let (found, root) = (fs::symlink_metadata(&path).about(&path)?, fs::metadata("/")?);
    match found.is_dir() {
        true if (found.dev(), found.ino()) == (root.dev(), root.ino()) => {
            Err(Code::InvalidArgument.because("the root directory cannot be removed"))
        }
        true if !request.recursive => fs::remove_dir(&path).about(&path),
        _ => remove_all(&path).about(&path),
    }
}

fn remove_all(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

pub fn read_archive(service: &Service, call: &Call, request: ReadArchiveRequest) -> Result {
    let (path, _) = locate(service, &request.path, &request.user)?;
    match path.file_name().filter(|_| !request.path.ends_with(b"/.") && request.path != b".") {
        Some(name) => Ok(pack(&path, name.as_ref(), call)?),
        None => Ok(pack(&path.join("."), ".".as_ref(), call)?),
    }
}

pub fn write_archive(service: &Service, call: &Call, request: WriteArchiveRequest) -> Result {
    let (path, user) = locate(service, &request.path, &request.user)?;
    place::make_directories(&path, Owner::of(&user))?;
    unpack::unpack(call.reader(), &path, (!request.keep_owners).then(|| Owner::of(&user)))
}
