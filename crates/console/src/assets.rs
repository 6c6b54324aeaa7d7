//! The files of `web/`, as they are. They hold no data, and are all that a stranger can get.

use crate::wire::{self, Response};

macro_rules! embed {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../web/", $path))),)*] };
}

const FILES: &[(&str, &str)] = embed![
    "actor/actions.js",
    "actor/facts.js",
    "actor/logs.js",
    "actor/page.js",
    "actor/snapshots.js",
    "actors/filter.js",
    "actors/launch.js",
    "actors/page.js",
    "actors/roster.js",
    "icon.svg",
    "index.html",
    "lib/api.js",
    "lib/dialog.js",
    "lib/dom.js",
    "lib/format.js",
    "lib/live.js",
    "lib/routes.js",
    "lib/table.js",
    "lib/tiers.js",
    "main.js",
    "pages/frame.js",
    "pages/sign-in.js",
    "pages/templates.js",
    "pages/wakes.js",
    "pages/workers.js",
    "style/base.css",
    "style/pages.css",
    "style/terminal.css",
    "terminal/keys.js",
    "terminal/pane.js",
    "terminal/screen.js",
];

pub fn find(path: &str) -> Option<Response> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (_, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let content_type = match wanted.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(wire::whole(content_type, text.as_bytes().into()))
}
