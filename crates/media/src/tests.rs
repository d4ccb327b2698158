//! Sources, from the values that name them.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::testing::StandIn;
use crate::{Access, Content, MAX_IMAGE_BYTES, MediaStore, Modality, Source, data_uri, uri};

fn store() -> Arc<MediaStore> {
    MediaStore::new(Box::new(StandIn::default()))
}

fn image(value: impl Into<Value>, access: &Access) -> Result<Source, String> {
    Source::read(&value.into(), Modality::Image, access).map_err(|error| error.to_string())
}

#[test]
fn every_form_of_one_file_is_the_same_source() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a cat: 1.png");
    fs::write(&path, "cat!").unwrap();
    let access = Access::open(&store(), folder.path());
    let (path, cat) = (path.to_str().unwrap(), data_uri(b"cat!"));
    for form in [
        json!(path),
        json!("a cat: 1.png"),
        json!(format!("file://{}", path.replace(' ', "%20"))),
        json!(format!("FILE://localhost{path}")),
        json!("data:image/png;base64,Y2F0\r\nIQ==\n"),
        json!("DATA:image/png;BASE64,Y2F0IQ"),
        json!({"bytes": cat, "path": "elsewhere.png"}),
        json!({"bytes": null, "path": path, "max_pixels": null}),
        json!({"type": "image", "image": {"bytes": cat}}),
        json!({"type": "image_url", "image_url": {"url": cat, "detail": "low"}}),
    ] {
        assert!(image(form.clone(), &access) == Ok(Source::image("cat!".into())), "{form}");
    }

    let bounded = |pixels| image(json!({"image": cat, "max_pixels": pixels}), &access).unwrap();
    assert_eq!(bounded(json!(900)).digest(), bounded(json!(900.0)).digest());
    assert_ne!(bounded(json!(900)).digest(), bounded(json!(901)).digest());

    let frames = json!({"video": [path, {"bytes": data_uri(b"dog")}], "fps": 4});
    let video = Source::read(&frames, Modality::Video, &access).unwrap();
    assert!(video.content == Content::Frames(vec!["cat!".into(), "dog".into()]));
    for source in [video, bounded(json!(900)), Source::image("cat!".into()).resized_once()] {
        assert!(Source::read(&source.to_json(), source.modality(), &access).unwrap() == source);
    }
}

#[test]
fn a_wrong_value_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let sized = |name, size| fs::File::create(folder.path().join(name)).unwrap().set_len(size);
    sized("empty.png", 0).and(sized("huge.png", MAX_IMAGE_BYTES + 1)).unwrap();
    let (access, cat) = (Access::open(&store(), folder.path()), data_uri(b"cat"));
    let images = [
        (json!("missing.png"), "missing.png\": No such file"),
        (json!("empty.png"), "is empty"),
        (json!("huge.png"), "over the limit of 100"),
        (json!("."), "not a regular file"),
        (json!("s3://bucket/cat.png"), "cannot open \"s3\""),
        (json!("data:image/png,cat"), "no \";base64,\""),
        (json!("data:image/png;base64,b'Y2F0'"), "not valid base64"),
        (json!(null), "is null"),
        (json!([cat]), "is a list"),
        (json!({"bytes": null, "path": null}), "none of the keys"),
        (json!({"image": cat, "max_pixel": 9}), "unknown key \"max_pixel\""),
        (json!({"image": cat, "fps": 2}), "unknown key \"fps\""),
        (json!({"image": cat, "max_pixels": 0.5}), "a whole number above 0"),
        (json!({"image": cat, "resized_width": 9}), "only one of"),
        (json!({"image": cat, "min_pixels": 9, "max_pixels": 8}), "above its max_pixels"),
    ];
    let videos = [
        (json!([]), "an empty list"),
        (json!([cat, "missing.png"]), "frame 1: cannot read"),
        (json!([{"image": cat, "max_pixels": 9}]), "frame 0: has options"),
        (json!({"video": cat, "fps": 1, "nframes": 2}), "both nframes and fps"),
        (json!({"video": cat, "use_audio": true}), "does not read audio"),
    ];
    for (modality, cases) in [(Modality::Image, &images[..]), (Modality::Video, &videos)] {
        for (value, cause) in cases {
            let error = Source::read(value, modality, &access).err().expect(cause).to_string();
            assert!(error.starts_with(modality.name()) && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_client_reads_only_the_files_inside_the_allowed_folder() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    for name in ["open/sub/cat.png", "open-not/secret.png"] {
        fs::create_dir_all(at(name).parent().unwrap()).and(fs::write(at(name), name)).unwrap();
    }
    for (link, target) in [
        ("alias", "open"),
        ("open/in.png", "open/sub/cat.png"),
        ("open/out.png", "open-not/secret.png"),
        ("open/door", "open-not"),
    ] {
        symlink(at(target), at(link)).unwrap();
    }
    let access = Access::restricted(&store(), Some(&at("alias")), &[]).unwrap();
    let closed = Access::restricted(&store(), None, &[]).unwrap();
    let uri = |name| format!("file://{}", at(name).display());
    for name in ["sub/cat.png", "in.png", "sub/../in.png", &uri("alias/sub/cat.png")] {
        assert_eq!(image(name, &access).unwrap().files(), [b"open/sub/cat.png"]);
        assert!(image(name, &closed).is_err());
    }
    for name in [
        "out.png",
        "door/secret.png",
        "../open-not/secret.png",
        "missing.png",
        &uri("open-not/secret.png"),
        &uri("open/%2e%2e/open-not/secret.png"),
    ] {
        let error = image(name, &access).err().expect(name);
        assert!(error.contains("is not a file that this server may open"), "{error}");
    }
    assert!(image(data_uri(b"cat"), &closed).is_ok());
    assert!(Access::restricted(&store(), Some(&at("missing")), &[]).is_err());
}

/// The stand-in opens no socket.
#[test]
fn every_redirect_is_held_to_the_allowed_domains() {
    let access = Access::restricted(&store(), None, &["Good.test".into()]).unwrap();
    let open = Access::open(&store(), "");
    let moved = |url: &str| format!("http://good.test/?to={url}");
    let cat = "HTTPS://GOOD.test:8443/cat.png";
    assert_eq!(image(moved(cat), &access).unwrap().files(), [cat.as_bytes()]);
    for url in [
        "http://bad.test/",
        "http://good.test.bad.test/",
        "http://sub.good.test/",
        "http://good.test@bad.test/",
        "http://good.test:80@bad.test/",
        "http://good.test\\.bad.test/",
        "http://bad.test#good.test/",
    ] {
        for url in [url.to_owned(), moved(url)] {
            assert!(image(&*url, &access).err().expect(&url).contains("--allowed-media-domains"));
            assert!(image(url, &open).is_ok());
        }
    }
    assert!(image(moved("file:///cat.png"), &open).err().unwrap().contains("is not a URL"));
    let endless = moved("").replace("test/", "test/a").repeat(7);
    let error = image(endless.replacen("//", "//me:secret@", 1), &open).err().unwrap();
    assert!(error.contains("\"http://good.test/a\": it is redirected more than 5"), "{error}");
}

/// Text from the pieces that the parser tells apart.
fn address() -> impl Strategy<Value = String> {
    let starts = ["", "data:", "data:;base64,", "file://", "FILE://localhost", "http://", "é://"];
    let pieces =
        ["good.test", "/", ":", "@", "%", "%2", "%2F", "?", "#", "=", "é", " ", "\\", "80"];
    let piece = prop_oneof![4 => select(pieces.to_vec()).prop_map(String::from), 1 => ".{0,3}"];
    (select(starts.to_vec()), vec(piece, 0..8))
        .prop_map(|(start, pieces)| start.to_owned() + &pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn any_address_is_read_or_refused_and_an_allowed_url_begins_with_its_host(address in address()) {
        let access = Access::restricted(&store(), None, &["good.test".into()]).unwrap();
        if image(&*address, &access).is_ok() && !address.starts_with("data:") {
            let port = address.strip_prefix("http://good.test").unwrap();
            let rest = port.strip_prefix(':').map_or(port, |it| it.trim_start_matches(char::is_numeric));
            prop_assert!(rest.is_empty() || rest.starts_with(['/', '?', '#']));
        }
    }

    #[test]
    fn any_bytes_come_back_from_their_uri(bytes in vec(any::<u8>(), 0..20)) {
        prop_assert_eq!(&uri::data(&data_uri(&bytes)).unwrap(), &bytes);
        let escaped = String::from_iter(bytes.iter().map(|byte| format!("%{byte:02X}")));
        let path = uri::file_path(&format!("file://{escaped}"));
        prop_assert_eq!(Path::as_os_str(&path).as_bytes(), bytes);
    }
}
