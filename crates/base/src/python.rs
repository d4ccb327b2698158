use std::path::Path;
use std::process::Command;

/// `python/ferl/_startup.py` has the same line.
const RUN_MODULE: &str = "import sys; sys.path.sort(key=lambda entry: not entry); import runpy; \
    runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)";

/// As `python -m MODULE`, but the working folder is searched last, so that a user's `secrets.py`
/// or `types.py` does not take the place of the standard module.
pub fn python_module(python: &Path, module: &str) -> Command {
    let mut command = Command::new(python);
    command.args(["-c", RUN_MODULE, module]);
    command
}
