//! Keeping pulled images within a budget.

use std::{
    fs::{self, File},
    sync::{Arc, mpsc},
    time::{Duration, SystemTime},
};

use hibernal_image::{Image, ImageStore, Options};
use parking_lot::Mutex;

use crate::{
    fixture::{ARCH, Layout, Store, Tar, gzip, noise, sha256},
    listing::{assert_matches_umoci, contents},
    servers::{Proxy, Registry, forward},
};

/// A layer takes twice this: once as a blob and once unpacked.
const LAYER_BYTES: usize = 1 << 20;

fn layer(seed: usize) -> Vec<u8> {
    Tar::default().file(&format!("file{seed}"), noise(LAYER_BYTES + seed)).end()
}

/// Room for that many layers and their images' small files.
fn room_for(layers: u64) -> u64 {
    (2 * layers + 1) * LAYER_BYTES as u64
}

/// Every app has the same bottom layer.
fn app(seed: usize) -> Layout {
    Layout::of(&[layer(0), layer(seed)])
}

async fn pull(store: &Store, registry: &Registry, layout: &Layout) -> Arc<Image> {
    registry.push(layout, "app:v", &[]);
    store.pull(&format!("{}/app:v", registry.address)).await.unwrap()
}

fn let_minutes_pass(store: &Store, minutes: u64) {
    for record in store.items("images").into_iter().map(|path| File::open(path).unwrap()) {
        let used: SystemTime = record.metadata().unwrap().modified().unwrap();
        record.set_modified(used - Duration::from_secs(minutes * 60)).unwrap();
    }
}

fn is_whole(image: &Image) -> bool {
    image.layers.iter().all(|layer| layer.exists())
}

#[tokio::test]
async fn the_least_recently_used_go_first_and_shared_layers_last() {
    let (registry, store) = (Registry::open(), Store::new());
    let mut images = Vec::new();
    for seed in 1..=3 {
        images.push(pull(&store, &registry, &app(seed)).await);
        let_minutes_pass(&store, 1);
    }
    store.pull(&images[0].reference).await.unwrap();
    let kept_within = |budget| {
        store.images.trim(budget, &[]).unwrap();
        images.iter().map(|image| is_whole(image)).collect::<Vec<_>>()
    };
    assert_eq!(kept_within(0), [true; 3], "each was used in the last ten minutes");
    let_minutes_pass(&store, 11);
    assert_eq!(kept_within(room_for(4)), [true; 3]);
    assert_eq!(kept_within(room_for(3)), [true, false, true]);
    assert_eq!(kept_within(room_for(2)), [true, false, false]);
    assert_matches_umoci(&images[0], &app(1));
    kept_within(0);
    store.assert_no_image();
    assert_matches_umoci(&store.pull(&images[1].reference).await.unwrap(), &app(2));
}

#[tokio::test]
async fn an_index_stays_while_it_is_in_use_and_then_goes_whole() {
    let (registry, store, layout) = (Registry::open(), Store::new(), Layout::empty());
    layout.list(&[("latest", layout.index(&["s390x", ARCH]))]);
    let image = pull(&store, &registry, &layout).await;
    drop(registry);
    let_minutes_pass(&store, 11);
    store.images.trim(0, &["not a reference".into(), format!("mirror/app@{}", layout.digest())]).unwrap();
    assert_eq!(contents(&store.pull(&image.reference).await.unwrap(), "arch"), ARCH);
    let_minutes_pass(&store, 11);
    store.images.trim(0, &[]).unwrap();
    store.assert_no_image();
}

#[tokio::test]
async fn what_was_imported_stays_even_if_it_was_also_pulled() {
    let (registry, store, index) = (Registry::open(), Store::new(), Layout::empty());
    let pulled_first = pull(&store, &registry, &app(1)).await;
    store.import(&app(1)).unwrap();

    index.list(&[("latest", index.image(&[Tar::default().file("arch", ARCH).end()], gzip, ARCH))]);
    let imported_first = store.import(&index).unwrap();
    index.list(&[("latest", index.index(&[ARCH]))]);
    pull(&store, &registry, &index).await;

    let only_pulled = pull(&store, &registry, &app(2)).await;
    drop(registry);
    let_minutes_pass(&store, 11);
    store.images.trim(0, &[]).unwrap();
    assert!(!is_whole(&only_pulled));
    assert_eq!(store.items("images").len(), 2);
    assert_matches_umoci(&store.pull(&pulled_first.reference).await.unwrap(), &app(1));
    assert_eq!(contents(&store.pull(&imported_first.reference).await.unwrap(), "arch"), ARCH);
}

#[tokio::test]
async fn a_pull_keeps_the_layer_that_it_counts_on() {
    let (registry, store) = (Registry::open(), Store::new());
    let old = pull(&store, &registry, &app(1)).await;
    let_minutes_pass(&store, 11);
    registry.push(&app(2), "app:new", &[]);

    // The shared layer comes first, so it has been found here by the time that the other is asked for.
    let (trimmed, outcome) = mpsc::channel();
    let (images, upstream, trimmed) = (store.images.clone(), registry.address.clone(), Mutex::new(trimmed));
    let own_blob = sha256(&gzip(&layer(2)));
    let proxy = Proxy::start(move |request| {
        if request.contains(&own_blob) {
            trimmed.lock().send(images.trim(0, &[])).unwrap();
        }
        forward(request, &upstream)
    });
    let new = store.pull(&format!("{}/app:new", proxy.address)).await.unwrap();
    outcome.try_recv().unwrap().unwrap();
    assert!(!is_whole(&old));
    assert!(proxy.requests_for(&sha256(&gzip(&layer(0)))).is_empty());
    assert_matches_umoci(&new, &app(2));
}

#[test]
fn imports_survive_constant_trimming() {
    let store = Store::new();
    std::thread::scope(|scope| {
        let importer = scope.spawn(|| [1, 2, 3].map(|seed| store.import(&app(seed)).unwrap()));
        while !importer.is_finished() {
            store.images.trim(0, &[]).unwrap();
        }
        for (image, seed) in importer.join().unwrap().iter().zip(1..) {
            assert_matches_umoci(image, &app(seed));
        }
    });
}

#[tokio::test]
async fn a_trim_that_was_killed_is_finished_by_the_next() {
    let registry = Registry::open();
    let order = ["images", "diff-ids", "layers"];
    for swept in 1..=order.len() {
        for pull_again in [false, true] {
            let mut store = Store::new();
            let image = pull(&store, &registry, &app(1)).await;
            let bin = store.directory.path().join("tmp/bin");
            fs::create_dir(&bin).unwrap();
            for (index, item) in order[..swept].iter().flat_map(|shelf| store.items(shelf)).enumerate() {
                fs::rename(item, bin.join(index.to_string())).unwrap();
            }
            store.images = ImageStore::open(store.directory.path(), Options::default()).unwrap();
            if pull_again {
                assert_matches_umoci(&store.pull(&image.reference).await.unwrap(), &app(1));
            } else {
                store.images.trim(u64::MAX, &[]).unwrap();
                store.assert_no_image();
            }
        }
    }
}
