//! The forms in which a plug-in gives an image. The stand-in processor takes any file.

use ferl_media::testing::StandIn;
use ferl_media::{Content, MediaStore};

use super::*;

const TOOLS: &str = r#"
import base64, numpy
from PIL import Image
from verl.tools.schemas import ToolResponse

red = Image.new("RGB", (3, 2), "red")
red.save("red.png", compress_level=1)
file = open("red.png", "rb").read()
uri = "data:image/png;base64," + base64.b64encode(file).decode()

@function_tool(schema={"type": "function", "function": {"name": "give", "description": "Gives."}})
def give(code):
    return eval(code)
"#;

pub(super) fn episode_that_sees(hosts: &Arc<AgentHosts>) -> (HostClient, Arc<MediaStore>) {
    let store = MediaStore::new(Box::new(StandIn::default()));
    (hosts.episode(Map::new()).with_media(EpisodeMedia::new(Ok(store.clone()), &[])), store)
}

/// A content's text, with `[FILE]` for each image, all of which must be that file.
pub(super) fn outline(content: &Value, store: &MediaStore, file: &[u8]) -> String {
    let piece = |part: &Value| {
        let Some(digest) = part["image"].as_str() else { return text(part["text"].clone()) };
        let item = store.get(digest.parse().unwrap()).unwrap();
        assert!(item.source().content == Content::Image(file.into()));
        "[FILE]".into()
    };
    content.as_array().unwrap().iter().map(piece).collect()
}

#[test]
fn a_tools_images_are_shown_in_any_form_or_else_refused() {
    let mut project = Project::with_tools(TOOLS);
    project.setup.vision = Some(VisionSetup::default());
    let hosts = project.start();
    let (episode, store) = episode_that_sees(&hosts);
    let give = |code: &str| wait(episode.tool("give", object(json!({"code": code})), &[]));
    let file = fs::read(project.path("red.png")).unwrap();
    let path = format!("ToolResponse(image=[{:?}])", project.path("red.png"));
    for (code, expected) in [
        ("red", "[FILE]"),
        ("['a', numpy.asarray(red), 'b'], 1.0", "a[FILE]b"),
        ("ToolResponse(text='a', image=[red, file, uri])", "[FILE][FILE][FILE]a"),
        (&path, "[FILE]"),
        ("[{'type': 'text', 'text': 'a'}, {'type': 'image', 'image': red}]", "a[FILE]"),
        ("[{'type': 'image_url', 'image_url': {'url': uri}}]", "[FILE]"),
    ] {
        assert_eq!(outline(&give(code).unwrap().content, &store, &file), expected, "{code}");
    }
    assert_eq!(
        give("[{'type': 'image', 'id': 3}]").unwrap().content,
        "[{'type': 'image', 'id': 3}]"
    );
    for (code, told) in [
        ("ToolResponse(video=[[red]])", "takes no video"),
        ("[{'type': 'input_audio', 'input_audio': {}}]", "takes no audio"),
        ("{'plot': red}", "is not text, an image, or a list of these"),
        ("ToolResponse(image=['missing.png'])", "the image is unusable: cannot read"),
    ] {
        assert_mentions(give(code).unwrap_err(), &["invalid", told]);
    }
    let blind = wait(call(&hosts, "give", json!({"code": "red"})));
    assert_mentions(blind.unwrap_err(), &["reads only text"]);
}
