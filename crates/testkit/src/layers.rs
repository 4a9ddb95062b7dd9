//! Holds a crate to the order of the layers in the table of its `src/lib.rs`.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module in the table, with its row.
fn layers(lib: &str) -> Vec<(&str, usize)> {
    let rows = lib.lines().filter_map(|line| line.strip_prefix("//! | `"));
    rows.enumerate()
        .flat_map(|(row, text)| {
            let names = text.split('|').next().unwrap().split('`').step_by(2);
            names.map(move |name| (name, row))
        })
        .collect()
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap();
    paths
        .map(|entry| entry.unwrap().path())
        .flat_map(|path| match path.is_dir() {
            true => sources(&path),
            false => vec![path],
        })
        .collect()
}

/// The names that code takes from the crate's root, which is `depth` times `super` away. A group in
/// braces comes out as an empty name.
fn names_from_root(source: &str, depth: usize) -> Vec<&str> {
    let code = source.split("\nmod tests {").next().unwrap().lines();
    let roots = ["crate::".to_owned(), "super::".repeat(depth)];
    let mut names = Vec::new();
    // `$crate` is in the body of an exported macro, which is code of the crate that calls it.
    for line in code.filter(|line| !line.trim_start().starts_with("//") && !line.contains("$crate"))
    {
        for path in roots.iter().flat_map(|root| line.split(root).skip(1)) {
            names.extend(
                path.split(|c: char| !c.is_alphanumeric() && c != '_')
                    .next(),
            );
        }
    }
    names
}

/// Panics unless each module of the crate in `directory` imports only from earlier layers, from `hooks`, and
/// the names in `at_root`.
pub fn check(directory: &str, at_root: &[&str]) {
    let root = Path::new(directory).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let layers = layers(&lib);
    let row_of = |name: &str| Some(layers.iter().find(|it| it.0 == name)?.1);
    let (mut imports, mut faults) = (0, Vec::new());
    for file in sources(&root) {
        let inside = file.strip_prefix(&root).unwrap();
        let own = inside.iter().next().unwrap().to_str().unwrap();
        if ["lib.rs", "hooks.rs", "loom_tests.rs"].contains(&own) {
            continue;
        }
        let row = row_of(own).unwrap_or_else(|| panic!("`{own}` is not in the table"));
        let depth = inside.iter().count() - usize::from(inside.ends_with("mod.rs"));
        for name in names_from_root(&fs::read_to_string(&file).unwrap(), depth) {
            imports += 1;
            let is_earlier = row_of(name).is_some_and(|other| other < row);
            if !is_earlier && ![own, "hooks"].contains(&name) && !at_root.contains(&name) {
                faults.push(format!("{} imports `{name}`", inside.display()));
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(faults.is_empty(), "{faults:#?}");
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_way_to_the_root_is_seen() {
        let _limit = crate::time_limit();
        let source = "use crate::api::A;\n// crate::raw\nsuper::super::power::f(super::own, crate::B);\nuse crate::{a, b};";
        assert_eq!(super::names_from_root(source, 2), ["api", "B", "power", ""]);
    }
}
