//! Puts the data, the scripts and the styles into one file.
//!
//! Text from a run is only ever inside the JSON, and the scripts add it to the page as text nodes.
//! Behind that stands the page's policy: no script runs but ours, and nothing is fetched.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};

/// The page's scripts, which share one scope, in this order.
const SCRIPT: &str = concat!(
    include_str!("../page/basics.js"),
    include_str!("../page/chart.js"),
    include_str!("../page/overview.js"),
    include_str!("../page/curves.js"),
    include_str!("../page/time.js"),
    include_str!("../page/samples.js"),
    include_str!("../page/settings.js"),
    include_str!("../page/main.js"),
);

pub fn assemble(json: &str, plotly: &str) -> String {
    // A browser hashes a script after it has changed the line ends.
    let [plotly, script] = [plotly, SCRIPT].map(|text| text.replace("\r\n", "\n"));
    format!(
        include_str!("../page/index.html"),
        plotly_hash = hash(&plotly),
        script_hash = hash(&script),
        style = include_str!("../page/style.css"),
        json = inert(json),
        plotly = plotly,
        script = script,
    )
}

/// The same JSON, with nothing in it that could end its element or open a comment.
pub fn inert(json: &str) -> String {
    json.replace('<', "\\u003c")
}

fn hash(script: &str) -> String {
    format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(script)))
}
