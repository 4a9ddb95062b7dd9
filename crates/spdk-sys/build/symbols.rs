//! What the installed libraries say of themselves, where SPDK's headers are silent.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use object::read::archive::ArchiveFile;
use object::{
    File, Object, ObjectKind, ObjectSection, ObjectSymbol, Relocation, RelocationTarget,
    SectionKind, Symbol,
};

use crate::install::Install;
use crate::linking::is_replaced;

/// Calls `visit` with each member of the static library, or else with the shared one.
fn each_object(install: &Install, library: &str, mut visit: impl FnMut(&File)) {
    let path = install.path_of(library, "a");
    let path = path.or_else(|| install.path_of(library, "so"));
    let bytes = path.and_then(|it| fs::read(it).ok()).unwrap_or_default();
    let members = match ArchiveFile::parse(&*bytes) {
        Ok(archive) => Vec::from_iter(
            archive
                .members()
                .filter_map(|member| member.ok()?.data(&*bytes).ok()),
        ),
        Err(_) => vec![&*bytes],
    };
    let objects = members.into_iter().filter_map(|it| File::parse(it).ok());
    objects.for_each(|object| visit(&object));
}

/// The string constant that `pointer` leads to, if it leads to one.
fn string_at(object: &File, pointer: &Relocation) -> Option<String> {
    let addend = u64::try_from(pointer.addend()).ok()?;
    let (section, address) = match pointer.target() {
        RelocationTarget::Symbol(index) => {
            let symbol = object.symbol_by_index(index).ok()?;
            let section = object.section_by_index(symbol.section_index()?).ok()?;
            (section, symbol.address() + addend)
        }
        _ => {
            let mut sections = object.sections().filter(|it| it.address() > 0);
            let section = sections.find(|it| addend.wrapping_sub(it.address()) < it.size())?;
            (section, addend)
        }
    };
    let (SectionKind::ReadOnlyData | SectionKind::ReadOnlyString) = section.kind() else {
        return None;
    };
    let start = usize::try_from(address - section.address()).ok()?;
    let bytes = section.data().ok()?.get(start..)?;
    String::from_utf8(bytes.split(|&byte| byte == 0).next()?.to_vec()).ok()
}

/// The strings that the constant `table` points to, in order.
fn strings_in(object: &File, table: &Symbol) -> Option<Vec<String>> {
    let section = object.section_by_index(table.section_index()?).ok()?;
    let is_inside = |(at, _): &(u64, _)| at.wrapping_sub(table.address()) < table.size();
    let is_shared = object.kind() == ObjectKind::Dynamic;
    let pointers = match object.dynamic_relocations().filter(|_| is_shared) {
        // Those that name a symbol are functions, and index another table of symbols.
        Some(all) => BTreeMap::from_iter(
            all.filter(is_inside)
                .filter(|(_, it)| it.target() == RelocationTarget::Absolute),
        ),
        None => BTreeMap::from_iter(section.relocations().filter(is_inside)),
    };
    let strings = Vec::from_iter(pointers.values().filter_map(|it| string_at(object, it)));
    (!strings.is_empty()).then_some(strings)
}

/// The keys of each table by which SPDK decodes a JSON object.
fn decoders(install: &Install) -> Vec<(String, Vec<String>)> {
    let mut found = Vec::new();
    let is_hosted = |library: &&String| library.starts_with("spdk_") && !is_replaced(library);
    for library in install.libraries.iter().filter(is_hosted) {
        each_object(install, library, |object| {
            for symbol in object.symbols() {
                if let Ok(name) = symbol.name()
                    && (name.ends_with("_decoders") || name.ends_with("_decoder"))
                    && let Some(keys) = strings_in(object, &symbol)
                {
                    found.push((name.to_owned(), keys));
                }
            }
        });
    }
    found
}

/// Empty if the library holds no machine code yet, as after link-time optimisation.
fn functions_of(install: &Install, library: &str) -> Vec<String> {
    let mut found = Vec::new();
    each_object(install, library, |object| {
        let symbols = object.symbols().chain(object.dynamic_symbols());
        let exported = symbols.filter(|it| it.is_global() && it.is_definition());
        let names = exported.filter_map(|it| it.name().ok());
        found.extend(
            names
                .filter(|it| it.starts_with("spdk_"))
                .map(str::to_owned),
        );
    });
    found
}

pub fn generate(install: &Install) -> Result<(), String> {
    let decoders = decoders(install)
        .into_iter()
        .map(|(name, keys)| format!("({name:?}, &{keys:?}),\n"));
    let folder = env::var_os("OUT_DIR").expect("cargo sets this");
    let write = |name, code: String| fs::write(Path::new(&folder).join(name), code);
    write("decoders.rs", format!("&[{}]", String::from_iter(decoders)))
        .and_then(|()| {
            let functions = functions_of(install, "spdk_thread");
            write("thread_functions.rs", format!("&{functions:?}"))
        })
        .map_err(|error| error.to_string())
}
