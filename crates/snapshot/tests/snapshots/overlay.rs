//! A workload's changes to a real overlay, carried to another mount in both ways.

use std::cell::Cell;
use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};

use hibernal_kernel::namespace::on_scratch_thread;
use hibernal_snapshot::tree::Target;
use proptest::collection::vec;
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use crate::changes::{apply, changes};
use crate::inline::{pack, unpack};
use crate::listing::{assert_same, listing};
use crate::{scratch, seeded};

/// Makes directories and overlays that end with their mount namespace.
struct Bench<'a> {
    root: &'a Path,
    made: Cell<u32>,
}

struct Overlay {
    upper: PathBuf,
    merged: PathBuf,
}

fn on_bench<T: Send>(work: impl FnOnce(&Bench) -> T + Send) -> T {
    let root = scratch();
    on_scratch_thread(|thread| {
        thread.new_mounts().unwrap();
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        work(&Bench { root: root.path(), made: Cell::new(0) })
    })
}

impl Bench<'_> {
    fn directory(&self) -> PathBuf {
        let path = self.root.join(self.made.replace(self.made.get() + 1).to_string());
        fs::create_dir(&path).unwrap();
        path
    }

    fn unpacked(&self, stream: &[u8]) -> PathBuf {
        let directory = self.directory();
        unpack(stream, &directory, Target::Empty).unwrap();
        directory
    }

    /// With a sandbox's options, and `volatile` so that unmounting does not wait for the disk.
    fn mount(&self, upper: PathBuf, lower: &[&PathBuf]) -> Overlay {
        let lower: Vec<_> = lower.iter().map(|layer| layer.to_str().unwrap()).collect();
        let (work, merged) = (self.directory(), self.directory());
        let options = format!(
            "volatile,redirect_dir=on,metacopy=off,index=off,lowerdir={},upperdir={},workdir={}",
            lower.join(":"),
            upper.display(),
            work.display()
        );
        let options = CString::new(options).unwrap();
        mount::mount("overlay", &merged, "overlay", MountFlags::NOATIME, options.as_c_str()).unwrap();
        Overlay { upper, merged }
    }
}

/// As for an actor: an image, a golden snapshot's changes as a layer above it, then several suspends.
#[test]
fn any_changes_give_the_same_merged_view() {
    let (replays, refusals) = (Cell::new(0), Cell::new(0));
    let property = |(image_changes, golden_changes, rounds): (Vec<_>, Vec<_>, Vec<Vec<_>>)| {
        let refused = on_bench(|bench| {
            let image = bench.directory();
            apply(&image_changes, &image);
            let golden = bench.mount(bench.directory(), &[&image]);
            apply(&golden_changes, &golden.merged);
            let golden_layer = bench.unpacked(&pack(&golden.upper).unwrap().0);

            let lower = [&golden_layer, &image];
            let mut actor = bench.mount(bench.directory(), &lower);
            // The merged root's own attributes are its upper directory's.
            let below_root =
                |overlay: &Overlay| listing(&overlay.merged).into_iter().skip(1).collect::<Vec<_>>();
            assert_eq!(below_root(&golden), below_root(&actor));

            let mut refused = 0;
            for changes in &rounds {
                apply(changes, &actor.merged);
                let (stream, summary) = pack(&actor.upper).unwrap();
                let mounted_after = bench.mount(bench.unpacked(&stream), &lower);
                assert_same(&actor.merged, &mounted_after.merged);

                let prepared = bench.mount(bench.directory(), &lower);
                let replayed = unpack(&stream, &prepared.merged, Target::Merged);
                if summary.has_redirects {
                    assert!(replayed.unwrap_err().to_string().contains("renamed directory"));
                    (actor, refused) = (mounted_after, refused + 1);
                } else {
                    replayed.unwrap();
                    assert_same(&actor.merged, &prepared.merged);
                    actor = prepared;
                }
            }
            refused
        });
        replays.set(replays.get() + rounds.len() - refused);
        refusals.set(refusals.get() + refused);
        Ok(())
    };
    seeded(120).run(&(changes(70), changes(25), vec(changes(25), 1..4)), property).unwrap();
    assert!(replays.get() > 100 && refusals.get() > 10, "{replays:?} replays, {refusals:?} refusals");
}

#[test]
fn a_directory_that_was_made_anew_hides_all_that_was_below() {
    on_bench(|bench| {
        let image = bench.directory();
        fs::create_dir_all(image.join("app/cache/old")).unwrap();
        fs::write(image.join("app/config"), "old").unwrap();
        let actor = bench.mount(bench.directory(), &[&image]);
        fs::remove_dir_all(actor.merged.join("app")).unwrap();
        fs::create_dir_all(actor.merged.join("app/cache/new")).unwrap();

        let prepared = bench.mount(bench.directory(), &[&image]);
        unpack(&pack(&actor.upper).unwrap().0, &prepared.merged, Target::Merged).unwrap();
        assert!(!prepared.merged.join("app/cache/old").exists());
        assert_same(&actor.merged, &prepared.merged);
    });
}
