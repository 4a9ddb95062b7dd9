//! Copies the journal, the mirror and their campaigns, and plants each bug behind a switch.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// A bug's name, its file, the code that is there, and the code that replaces it. That uses `BUG`, which is true
/// while the bug is switched on.
const BUGS: &[[&str; 4]] = &[
    [
        "acknowledges_before_the_flush",
        "journal/area.rs",
        "self.write_pages(HEADER_PAGES, wrapped)?;",
        "self.write_pages(HEADER_PAGES, wrapped)?; if BUG { return Ok(()); }",
    ],
    [
        "reuses_space_before_its_release_is_durable",
        "journal/area.rs",
        "self.write_pages(copy as u64, page.bufs())?;",
        "self.write_pages(copy as u64, page.bufs())?; if BUG && header.first_record > 0 { continue; }",
    ],
    [
        "replays_an_earlier_lap",
        "journal/area.rs",
        "it.start == start &&",
        "(BUG && it.start.page + self.ring_pages == start.page || it.start == start) &&",
    ],
    [
        "accepts_a_torn_batch",
        "journal/area.rs",
        "(crc32c(batch.body()) ==",
        "(BUG || crc32c(batch.body()) ==",
    ],
    [
        "tries_a_failed_flush_again",
        "journal/area.rs",
        "self.device.flush()\n",
        "self.device.flush().or_else(|it| if BUG { self.device.flush() } else { Err(it) })\n",
    ],
    [
        "acknowledges_before_the_second_copy_has_the_write",
        "mirror/follower.rs",
        "replica.check(&change, data.bufs())?;",
        "replica.check(&change, data.bufs())?;
        if BUG {
            let (volume, data) = (self.myself(), data.to_vec());
            rmi::spawn(move || volume.obey(id, || volume.replica.apply(&change, (&data).into())));
            return Ok(());
        }",
    ],
    [
        "flushes_only_one_copy",
        "mirror/follower.rs",
        "self.obey(id, || self.replica.commit(commits))",
        "self.obey(id, || if BUG { self.replica.count_commit(commits) } else { self.replica.commit(commits) })",
    ],
    [
        "lets_overlapping_writes_overtake",
        "mirror/owner.rs",
        "let turn = self.order.write(change.range());",
        "let turn = (!BUG).then(|| self.order.write(change.range()));",
    ],
    [
        "writes_before_the_dirty_map_is_durable",
        "mirror/replica/ledger.rs",
        "ledger.next.maps.mark(regions.clone(), has_data);",
        "ledger.next.maps.mark(regions.clone(), has_data); if BUG { return Ok(()); }",
    ],
    [
        "forgets_that_it_went_on_alone",
        "mirror/owner.rs",
        "if self.replica.state() != State::Ahead {",
        "if !BUG && self.replica.state() != State::Ahead {",
    ],
    [
        "trusts_its_label_after_a_restart",
        "mirror/tenure.rs",
        "self.doubts().0 ==",
        "BUG || self.doubts().0 ==",
    ],
];

/// What two of the bugs need: a file, the code that is there, and the code that replaces it.
const HELPERS: &[[&str; 3]] = &[
    [
        "mirror/replica/ledger.rs",
        "impl Replica {",
        "impl Replica {
            pub(crate) fn count_commit(&self, commits: u64) -> Result<()> {
                self.ledger.lock().next.standing.commits = commits;
                Ok(())
            }",
    ],
    [
        "mirror/volume.rs",
        "pub struct Volume {",
        "impl Volume { pub fn myself(&self) -> Arc<Self> { self.weak.upgrade().unwrap() } }
        pub struct Volume { weak: std::sync::Weak<Volume>,",
    ],
    [
        "mirror/volume.rs",
        "Arc::new(Volume {",
        "{ let senders = class(\"senders\", Priority::Normal)?; Arc::new_cyclic(|weak| Volume { weak: weak.clone(),",
    ],
    [
        "mirror/volume.rs",
        "senders: class(\"senders\", Priority::Normal)?,\n        });",
        "senders }) };",
    ],
];

/// Turn the real paths into the copies', and the copied tests into plain functions.
const RENAMES: &[(&str, &str)] = &[
    ("rmi_mirror::", "crate::mirror::"),
    ("#[test]", ""),
    ("#[cfg(test)]", "#[cfg(any())]"),
    ("fn scenario(", "pub fn scenario("),
    ("fn crash_again_and_again(", "pub fn crash_again_and_again("),
    (
        "FaultyDevice, Journal, MemoryDevice, Operation};",
        "FaultyDevice, MemoryDevice, Operation}; use crate::journal::Journal;",
    ),
];

/// Copies a file or a folder, in which `crate::` becomes `root`.
fn copy(from: &Path, to: &Path, root: &str) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir_all(to)?;
        return fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(&name), root)
        });
    }
    let text = fs::read_to_string(from)?.replace("crate::", root);
    let rename = |text: String, (old, new): &(&str, &str)| text.replace(old, new);
    fs::write(to, RENAMES.iter().fold(text, rename))
}

fn edit(file: &Path, old: &str, new: &str) -> io::Result<()> {
    let text = fs::read_to_string(file)?;
    let places = text.matches(old).count();
    assert!(
        places == 1,
        "{file:?} has {old:?} in {places} places; plant that bug anew in crates/planted/build.rs"
    );
    fs::write(file, text.replace(old, new))
}

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let mut modules = String::new();
    for (name, source, first, root) in [
        (
            "journal",
            "crates/block/src/block/journal",
            "/mod.rs",
            "crate::",
        ),
        ("journal_campaign.rs", "tests/sim/journal.rs", "", "crate::"),
        (
            "mirror",
            "examples/mirror/src",
            "/lib.rs",
            "crate::mirror::",
        ),
        (
            "mirror_campaigns",
            "examples/mirror/tests/simulated",
            "/main.rs",
            "crate::mirror_campaigns::",
        ),
    ] {
        let (source, to) = (Path::new("../..").join(source), out.join(name));
        println!("cargo::rerun-if-changed={}", source.display());
        copy(&source, &to, root)?;
        let (path, module) = (
            format!("{}{first}", to.display()),
            name.trim_end_matches(".rs"),
        );
        modules += &format!("#[allow(unused, clippy::all)] #[path = {path:?}] mod {module};\n");
    }
    let campaigns =
        "pub mod contract_campaign; pub mod mishap_campaign; mod pair; pub mod power_campaign;";
    fs::write(out.join("mirror_campaigns/main.rs"), campaigns)?;
    edit(
        &out.join("journal/mod.rs"),
        "use super::info::invalid;\nuse super::{",
        "use crate::block::info::invalid;\nuse crate::block::{",
    )?;
    for [file, old, new] in HELPERS {
        edit(&out.join(file), old, new)?;
    }
    for [name, file, old, new] in BUGS {
        edit(
            &out.join(file),
            old,
            &new.replace("BUG", &format!("crate::is_planted({name:?})")),
        )?;
    }
    fs::write(out.join("copies.rs"), modules)
}
