//! `ferl serve`: joins a loaded model to the server.

use ferl_base::{Error, Result};
use ferl_serve::{Access, ImagePolicy, ServedModel, Server};
use ferl_train::{Host, Reporter};

use crate::Terminal;
use crate::arguments::Serve;

const KEY_VARIABLE: &str = "FERL_API_KEY";

/// Loads the model and serves it until the user stops the server.
pub fn serve(options: Serve, host: &dyn Host, terminal: &Terminal) -> Result<()> {
    let api_key = api_key(options.api_key.clone())?;
    // A port that is taken should not cost the time to load a model.
    let server = Server::bind(&options.host, options.port)?;
    let address = server.address();
    if !address.ip().is_loopback() && api_key.is_none() {
        terminal.warn(&format!(
            "anyone who can reach {address} can use the model; set {KEY_VARIABLE} to require a key"
        ));
    }
    let context = options.max_model_len.map(|tokens| tokens as usize);
    let dtype = options.dtype.map(Into::into);
    let (backbone, format) = (options.backbone, options.tool_call_parser.as_deref());
    let (mut worker, mut model) = ferl_train::load_to_serve(
        &options.model,
        context,
        dtype,
        backbone,
        format,
        host,
        terminal,
    )?;
    let images = image_policy(&options, &model)?;
    let access = Access { api_key, max_requests: options.max_requests as usize, images };
    model.name = options.served_model_name.unwrap_or(options.model);
    model.separates_reasoning |= options.separate_reasoning;
    // Asking also tells the host that from here on a signal is ours to act on.
    if host.is_interrupted() {
        return Ok(());
    }
    terminal.note(&format!("Serving {}. Ctrl-C stops it.", model.name));
    terminal.print(&format!("http://{address}/v1"));
    server.run(model, access, &mut *worker, || host.is_interrupted())
}

fn image_policy(options: &Serve, model: &ServedModel) -> Result<Option<ImagePolicy>> {
    let (folder, domains) =
        (options.allowed_local_media_path.as_deref(), &options.allowed_media_domains);
    match model.tokenizer.media() {
        Ok(store) => ImagePolicy::new(store, folder, domains, options.limit_images).map(Some),
        Err(_) if folder.is_none() && domains.is_empty() => Ok(None),
        Err(error) => {
            let option = folder.map_or("--allowed-media-domains", |_| "--allowed-local-media-path");
            let cause = format!("the model takes no images ({})", error.problems()[0].cause);
            Err(Error::new(option, cause, "leave this option out"))
        }
    }
}

/// An empty key, as from a shell variable that is not set, must not leave the server open.
fn api_key(option: Option<String>) -> Result<Option<String>> {
    let (subject, key) = match (option, std::env::var_os(KEY_VARIABLE)) {
        (Some(key), _) => ("--api-key", key),
        (None, Some(key)) => (KEY_VARIABLE, key.to_string_lossy().into_owned()),
        (None, None) => return Ok(None),
    };
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::new(
            subject,
            "the key is empty, or cannot be sent in a header",
            "use ASCII letters, digits and punctuation, with no spaces",
        ));
    }
    Ok(Some(key))
}
