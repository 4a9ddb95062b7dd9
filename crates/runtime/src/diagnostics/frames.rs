//! From return addresses to functions, files and lines.

use std::collections::HashMap;
use std::ptr;

use crate::error::Frame;

impl Frame {
    /// Whether it is in one of these modules of this crate.
    fn is_in(&self, modules: &[&str]) -> bool {
        let sources = file!()
            .strip_suffix("diagnostics/frames.rs")
            .unwrap_or_default();
        let by_file = || Some(self.file.as_ref()?.rsplit_once(sources)?.1);
        let by_name = || {
            self.function
                .as_ref()?
                .trim_start_matches('<')
                .strip_prefix("rmi_runtime::")
        };
        let place = by_file().or_else(|| by_name().filter(|_| self.file.is_none()));
        place.is_some_and(|place| modules.iter().any(|module| place.starts_with(module)))
    }

    fn is_catching(&self) -> bool {
        let place = self.file.as_ref().or(self.function.as_ref());
        place.is_some_and(|it| {
            [
                "/panicking.rs",
                "/panic.rs",
                "/unwind_safe.rs",
                "std::panic",
            ]
            .iter()
            .any(|part| it.contains(part))
        })
    }
}

/// Slow at first, and needs a large stack: it is for an OS thread.
#[derive(Default)]
pub(super) struct Symbols(HashMap<usize, Vec<Frame>>);

impl Symbols {
    /// Without the runtime's frames that park the code, or that start it.
    pub(super) fn frames(&mut self, addresses: &[usize]) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in addresses {
            frames.extend_from_slice(self.0.entry(address).or_insert_with(|| resolve(address)));
        }
        let starts = [
            "task",
            "reactor/pollers",
            "reactor::pollers",
            "reactor/groups",
            "reactor::groups",
        ];
        frames.truncate(
            frames
                .iter()
                .position(|it| it.is_in(&starts))
                .unwrap_or(frames.len()),
        );
        while frames
            .pop_if(|it| it.is_catching() || it.is_in(&["sys"]))
            .is_some()
        {}
        let last_inner = frames.iter().rposition(|it| it.is_in(&["switch", "wait"]));
        frames.split_off(last_inner.map_or(0, |last| last + 1))
    }
}

impl Drop for Symbols {
    /// The parsed debug information can take more memory than the program.
    fn drop(&mut self) {
        backtrace::clear_symbol_cache();
    }
}

/// With line tables alone, an inlined call has no path, but all of its type arguments.
fn shortened(name: String) -> String {
    match name.split_once('<') {
        Some((bare, _)) if !bare.is_empty() && !bare.contains("::") => bare.to_owned(),
        _ => name,
    }
}

fn resolve(address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    backtrace::resolve(ptr::without_provenance_mut(address), |symbol| {
        frames.push(Frame {
            address,
            function: symbol.name().map(|name| shortened(format!("{name:#}"))),
            file: symbol.filename().map(|path| path.display().to_string()),
            line: symbol.lineno(),
        });
    });
    if frames.is_empty() {
        frames.push(Frame {
            address,
            function: None,
            file: None,
            line: None,
        });
    }
    frames
}
