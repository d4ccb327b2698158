//! Which files and URLs a source may name, and the reading of them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferl_base::{Bytes, Error, IoContext, Result};

use crate::uri::{self, excerpt};
use crate::{Fetched, MediaStore};

/// For one URL, with its redirects.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

#[derive(Clone)]
pub struct Access {
    scope: Scope,
    store: Arc<MediaStore>,
}

#[derive(Clone)]
enum Scope {
    /// Relative paths start at `folder`.
    Open { folder: PathBuf },
    /// `folder` is canonical.
    Restricted { folder: Option<PathBuf>, domains: Vec<String> },
}

impl Access {
    /// For datasets and plug-ins, which may name any file and URL. A relative path starts at
    /// `folder`, or at the working directory if there is no such file.
    pub fn open(store: &Arc<MediaStore>, folder: impl Into<PathBuf>) -> Self {
        Self { scope: Scope::Open { folder: folder.into() }, store: store.clone() }
    }

    /// For clients, which may name only the files inside `folder` and the URLs of `domains`.
    pub fn restricted(
        store: &Arc<MediaStore>,
        folder: Option<&Path>,
        domains: &[String],
    ) -> Result<Self> {
        let canonical = |folder: &Path| {
            let listed = folder.read_dir().and_then(|_| folder.canonicalize());
            listed.at(folder, "open the folder of media")
        };
        let folder = folder.map(canonical).transpose()?;
        let scope = Scope::Restricted { folder, domains: domains.to_vec() };
        Ok(Self { scope, store: store.clone() })
    }

    /// The bytes at a path or URI, if there are at most `limit`. An error's subject is `subject`.
    pub(crate) fn bytes(&self, address: &str, limit: u64, subject: &str) -> Result<Vec<u8>> {
        let read = match uri::scheme(address).map(str::to_ascii_lowercase).as_deref() {
            Some("data") => uri::data(address).map_err(|cause| {
                (cause.into(), "write it as data:image/png;base64,... with the file's bytes")
            }),
            Some("http" | "https") => self.download(address, limit),
            Some("file") => self.file(&uri::file_path(address), limit),
            Some(scheme) => Err((
                format!("ferl cannot open {}:// addresses", excerpt(scheme)),
                "give a path, an http(s) URL or a data: URI",
            )),
            None => self.file(Path::new(address), limit),
        };
        let within = |bytes: Vec<u8>| match bytes.len() as u64 {
            0 => Err((format!("{} is empty", excerpt(address)), "replace it")),
            size if size > limit => Err(too_large(address, limit)),
            _ => Ok(bytes),
        };
        read.and_then(within).map_err(|(cause, remedy)| Error::new(subject, cause, remedy))
    }

    fn file(&self, path: &Path, limit: u64) -> Result<Vec<u8>, Failure> {
        let name = path.to_string_lossy();
        let path = self.resolve(path)?;
        let unreadable = |error| {
            let cause = format!("cannot read {}: {error}", excerpt(&path.to_string_lossy()));
            (cause, "check the path; in a dataset, a relative one starts at the data file's folder")
        };
        // Opening a pipe would wait for ever, and a device has no end.
        let metadata = path.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err((format!("{} is not a regular file", excerpt(&name)), "name a file"));
        }
        if metadata.len() > limit {
            return Err(too_large(&name, limit));
        }
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        let read = File::open(&path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
        read.map(|_| bytes).map_err(unreadable)
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf, Failure> {
        match &self.scope {
            Scope::Open { folder } => {
                let beside = folder.join(path);
                Ok(if !beside.exists() && path.exists() { path.into() } else { beside })
            }
            Scope::Restricted { folder, .. } => {
                let inside = folder.as_ref().and_then(|folder| {
                    folder.join(path).canonicalize().ok().filter(|path| path.starts_with(folder))
                });
                // One answer for all, so that a client cannot learn which files exist.
                inside.ok_or_else(|| {
                    let name = excerpt(&path.to_string_lossy());
                    let remedy = "send it as a data: URI, or have the operator allow its folder \
                                  with --allowed-local-media-path";
                    (format!("{name} is not a file that this server may open"), remedy)
                })
            }
        }
    }

    /// Redirects are followed here, so that each of them is held to the allowed domains.
    fn download(&self, first: &str, limit: u64) -> Result<Vec<u8>, Failure> {
        let deadline = Instant::now() + TIMEOUT;
        let failed = |cause: &str| {
            let cause = format!("cannot download {}: {cause}", excerpt(first));
            (cause, "check the URL, or give the file itself")
        };
        let mut url = first.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            self.permit(&url)?;
            let time = deadline.saturating_duration_since(Instant::now());
            match self.store.processor().fetch(&url, limit, time) {
                Ok(Fetched::Body(bytes)) => return Ok(bytes),
                Ok(Fetched::Redirect(next)) => url = next,
                Err(error) => return Err(failed(&error.problems()[0].cause)),
            }
        }
        Err(failed(&format!("it is redirected more than {MAX_REDIRECTS} times")))
    }

    fn permit(&self, url: &str) -> Result<(), Failure> {
        let allowed = match &self.scope {
            Scope::Open { .. } => uri::authority(url).is_some(),
            Scope::Restricted { domains, .. } => uri::plain_host(url)
                .is_some_and(|host| domains.iter().any(|domain| domain.eq_ignore_ascii_case(host))),
        };
        let remedy = match self.scope {
            Scope::Open { .. } => "give an http(s) URL that leads to the file",
            Scope::Restricted { .. } => {
                "send it as a data: URI, or have the operator allow its host with \
                 --allowed-media-domains"
            }
        };
        let refusal = || (format!("{} is not a URL that ferl may open", excerpt(url)), remedy);
        allowed.then_some(()).ok_or_else(refusal)
    }
}

/// A cause and its remedy.
type Failure = (String, &'static str);

fn too_large(address: &str, limit: u64) -> Failure {
    (format!("{} is over the limit of {}", excerpt(address), Bytes(limit)), "make it smaller")
}
