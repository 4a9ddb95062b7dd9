//! Keeps the other libraries that a shared SPDK needs.
//!
//! SPDK's shared libraries do not name all that they use, such as DPDK and OpenSSL, and the linker
//! drops a library that the program does not refer to. So the program refers to a function of each.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command
        .output()
        .map_err(|error| format!("could not run {:?}: {error}", command.get_program()))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Where the linker finds a library that is in none of SPDK's folders.
pub fn system_path(library: &str) -> Result<PathBuf, String> {
    let path = output_of(Command::new("cc").arg(format!("-print-file-name=lib{library}.so")))?;
    Ok(path.trim().into())
}

/// `None` if this is no shared library, as for those that have become part of the C library.
fn a_function_of(library: &Path) -> Result<Option<String>, String> {
    let symbols = output_of(
        Command::new("nm")
            .args(["-D", "--defined-only"])
            .arg(library),
    )?;
    let mut names = symbols
        .lines()
        .filter_map(|line| line.split_once(" T ")?.1.split("@@").next());
    let name = names.find(|name| !name.starts_with('_') && !name.contains('@'));
    Ok(name.map(str::to_owned))
}

pub fn generate(libraries: &[PathBuf]) -> Result<(), String> {
    let mut code = "&[".to_owned();
    for library in libraries {
        if let Some(name) = a_function_of(library)? {
            let declaration = format!("#[link_name = {name:?}] fn anchor();");
            let _ = write!(
                code,
                "{{ unsafe extern \"C\" {{ {declaration} }} anchor }},"
            );
        }
    }
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets this")).join("anchors.rs");
    fs::write(path, code + "]").map_err(|error| error.to_string())
}
