//! Imports between the library's top-level modules point one way.

use std::fs;
use std::path::{Path, PathBuf};

/// The top-level modules. Each may import only those that follow it.
const LAYERS: [&str; 15] = [
    "session",
    "table_functions",
    "distributed",
    "optimizer",
    "report",
    "physical_plan",
    "aggregation",
    "shuffle",
    "execution",
    "memory",
    "metrics",
    "hash_table",
    "sort",
    "kernels",
    "config",
];

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect()
        }
        Err(_) => vec![path.into()],
    }
}

fn get_leading_identifier(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// Returns the name after each `crate::` in `source`, outside its comments and its unit tests.
fn list_imported_names(source: &str) -> Vec<String> {
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let paths = code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap_or_default().split(',').collect(),
        None => vec![path],
    });
    paths.map(get_leading_identifier).filter(|name| !name.is_empty()).map(String::from).collect()
}

/// Returns the index in [`LAYERS`] of the module `name`, or of the one from which `library_source`
/// exports `name`.
fn find_layer(name: &str, library_source: &str) -> usize {
    let find_module = |name| LAYERS.iter().position(|layer| *layer == name);
    let mut exports = library_source.split("pub use ").skip(1);
    let is_exported = |export: &&str| {
        let mut names = export.split(';').next().unwrap_or_default().split([':', '{', ',']);
        names.any(|exported| get_leading_identifier(exported) == name)
    };
    let layer = find_module(name)
        .or_else(|| find_module(get_leading_identifier(exports.find(is_exported)?)));
    layer.unwrap_or_else(|| panic!("crate::{name} is in no module of LAYERS"))
}

#[test]
fn imports_point_downward() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library_source = fs::read_to_string(root.join("lib.rs")).unwrap();
    let mut upward_imports = Vec::new();
    for file in list_source_files(&root).iter().filter(|file| !file.ends_with("lib.rs")) {
        let relative_path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let layer = find_layer(get_leading_identifier(relative_path), &library_source);
        for name in list_imported_names(&fs::read_to_string(file).unwrap()) {
            if find_layer(&name, &library_source) < layer {
                upward_imports.push(format!("{relative_path} imports crate::{name}"));
            }
        }
    }
    assert_eq!(upward_imports, [""; 0]);
}

#[test]
fn imports_are_found_in_lists_and_inline_paths() {
    let source =
        "use crate::{Mode,\n report::Size};\n// crate::sort\nfn f() { crate::memory::g() }";
    assert_eq!(list_imported_names(source), ["Mode", "report", "memory"]);
    assert_eq!(LAYERS[find_layer("Mode", "pub use config::{Mode, SkewConfig};")], "config");
}
