//! The self-check: before a GPU's fast versions are used, each is compared with its plain twin.

mod cases;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ferl_base::{Error, Result, is_out_of_memory, panic_text};
use tch::{Kind, Tensor};

use self::cases::{Case, stand_in};
use crate::cuda::{Gpu, Kernel};
use crate::types::Heads;

/// For each kernel, its largest error as a share of the largest value, or else why it failed.
pub type Verdicts = BTreeMap<Kernel, Result<f64, String>>;

impl Gpu {
    /// Disables each kernel that fails for a model of this dtype and these heads, and warns of it.
    /// Verdicts are cached on disk, so only a machine's first run pays for them.
    pub fn verify(self: &Rc<Self>, kind: Kind, heads: Heads) -> Result<()> {
        let path = self.verdicts_path(kind, heads);
        let known: Verdicts = read(&path).unwrap_or_default();
        let (trusted_before, mut verdicts) = (Kernel::ALL.map(|k| self.trusts(k)), known.clone());
        let outcome = self.complete(&mut verdicts, kind, heads);
        if verdicts != known {
            // A cache that cannot be written only costs the next run a few seconds.
            let _ = write(&path, &verdicts);
        }
        for (kernel, was_trusted) in Kernel::ALL.into_iter().zip(trusted_before) {
            if let (true, Some(Err(cause))) = (was_trusted, verdicts.get(&kernel)) {
                self.warn(&format!(
                    "the GPU kernel for {} failed its self-check, so its slower plain twin is used: {cause}. \
                     Please report this with the output of `ferl gpu-check`. To check again, delete {}",
                    kernel.name(),
                    path.display(),
                ));
            }
        }
        outcome
    }

    /// Checks every kernel afresh, ignoring the cached verdicts.
    pub fn check(self: &Rc<Self>, kind: Kind, heads: Heads) -> Result<Verdicts> {
        let mut verdicts = Verdicts::new();
        self.disabled.take();
        self.complete(&mut verdicts, kind, heads).map(|()| verdicts)
    }

    fn complete(self: &Rc<Self>, verdicts: &mut Verdicts, kind: Kind, heads: Heads) -> Result<()> {
        let _entered = self.enter();
        let case = Case { kind, device: self.device, heads: stand_in(heads) };
        for kernel in Kernel::ALL {
            if self.trusts(kernel) && !verdicts.contains_key(&kernel) {
                let verdict = self.compare(kernel, case);
                if let Some(cause) = verdict.as_ref().err().filter(|cause| is_out_of_memory(cause))
                {
                    return Err(Error::new(
                        "the GPU's self-check",
                        cause,
                        "stop whatever else uses this GPU",
                    ));
                }
                verdicts.insert(kernel, verdict);
            }
            if let Some(Err(cause)) = verdicts.get(&kernel) {
                self.disabled.borrow_mut().insert(kernel);
                // After a bad address, CUDA refuses all further work in the process.
                if caught(|| case.noise(0, &[1]).double_value(&[0])).is_err() {
                    return Err(Error::new(
                        "the GPU's self-check",
                        format!("the kernel for {} left the GPU unusable: {cause}", kernel.name()),
                        "run the command again, and it will use the plain twin; please report this",
                    ));
                }
            }
        }
        Ok(())
    }

    /// A kernel's error against its plain twin, which computes in f32 from the same values.
    fn compare(&self, kernel: Kernel, case: Case) -> Result<f64, String> {
        let disabled = self.disabled.replace(BTreeSet::from(Kernel::ALL));
        let expected = caught(|| Case { kind: Kind::Float, ..case }.run(kernel));
        self.disabled.replace(disabled);
        let expected = expected?;
        let tolerance = match (kernel, case.kind) {
            // They round to bf16 on the way as well as at the end.
            (Kernel::FlashAttention | Kernel::PagedAttention | Kernel::Graph, Kind::BFloat16) => {
                3e-2
            }
            (
                Kernel::Norm
                | Kernel::Rope
                | Kernel::Swiglu
                | Kernel::Epilogue
                | Kernel::Experts
                | Kernel::DeltaRule,
                Kind::BFloat16,
            ) => 1e-2,
            _ => 1e-4,
        };
        let errors = caught(|| Vec::from_iter(case.run(kernel).iter().zip(&expected).map(error)))?;
        match errors.iter().find(|error| error.is_nan() || **error > tolerance) {
            Some(error) => Err(format!("it is off by {error:.1e} of the largest value")),
            None => Ok(errors.into_iter().fold(0.0, f64::max)),
        }
    }

    fn verdicts_path(&self, kind: Kind, heads: Heads) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        let model = (kind, format!("{:?}", stand_in(heads)));
        let code = (env!("CARGO_PKG_VERSION"), Kernel::ALL.map(Kernel::source));
        (&self.properties.identity, model, code).hash(&mut hasher);
        self.properties.cache_folder.join(format!("{:016x}.json", hasher.finish()))
    }
}

fn error((actual, expected): (&Tensor, &Tensor)) -> f64 {
    let largest = |x: &Tensor| x.abs().max().double_value(&[]);
    largest(&(actual.to_kind(Kind::Double) - expected)) / largest(expected).max(1e-6)
}

fn caught<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| panic_text(&*panic))
}

fn read(path: &Path) -> Option<Verdicts> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Several workers may write at once, so each renames a file of its own.
fn write(path: &Path, verdicts: &Verdicts) -> std::io::Result<()> {
    let own = path.with_extension(std::process::id().to_string());
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(&own, serde_json::to_vec(verdicts)?)?;
    fs::rename(own, path)
}
