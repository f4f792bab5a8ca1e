//! The modules of the search must not depend on each other in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type ModulePath = Vec<String>;
type Graph = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// Adds the source of `module` and of its submodules, without comments, to `sources`.
fn read_modules(directory: &Path, module: &[String], sources: &mut BTreeMap<ModulePath, String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = if name == "mod" { module.to_vec() } else { [module, &[name]].concat() };
        if path.is_dir() {
            read_modules(&path, &child, sources);
        } else {
            let source = fs::read_to_string(&path).unwrap();
            let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
            sources.insert(child, code.collect::<Vec<_>>().join("\n"));
        }
    }
}

/// The absolute form of a path that starts with `super::` or `crate::`.
fn resolve_path(module: &[String], path: &str) -> Option<ModulePath> {
    let (root, rest) = path.split_once("::")?;
    match root {
        "crate" => Some(rest.split("::").map(str::to_owned).collect()),
        "super" => {
            let parent = &module[..module.len() - 1];
            let append =
                || [parent, &rest.split("::").map(str::to_owned).collect::<Vec<_>>()].concat();
            Some(resolve_path(parent, rest).unwrap_or_else(append))
        }
        _ => None,
    }
}

/// A module depends on its submodules, and on the innermost module of every path that it names.
fn build_graph(sources: &BTreeMap<ModulePath, String>) -> Graph {
    let find_dependencies = |(module, code): (&ModulePath, &String)| {
        let words = code.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        let named = words.filter_map(|word| {
            let path = resolve_path(module, word)?;
            sources.keys().filter(|other| path.starts_with(other)).max_by_key(|other| other.len())
        });
        let submodules = sources.keys().filter(|other| other.starts_with(module));
        (
            module.clone(),
            named.chain(submodules).filter(|&other| other != module).cloned().collect(),
        )
    };
    sources.iter().map(find_dependencies).collect()
}

/// The modules that are in a cycle or depend on one: those that a topological sort cannot remove.
fn find_unsortable_modules(mut graph: Graph) -> Vec<String> {
    while let Some((leaf, _)) =
        graph.iter().find(|(_, targets)| targets.iter().all(|target| !graph.contains_key(target)))
    {
        graph.remove(&leaf.clone());
    }
    graph.keys().map(|module| module.join("::")).collect()
}

fn read_search_modules() -> BTreeMap<ModulePath, String> {
    let mut sources = BTreeMap::new();
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/search");
    read_modules(&directory, &["search".to_owned()], &mut sources);
    sources
}

#[test]
fn search_modules_have_no_import_cycle() {
    let modules = find_unsortable_modules(build_graph(&read_search_modules()));
    assert!(modules.is_empty(), "these modules are in or above an import cycle: {modules:?}");
}

#[test]
fn find_unsortable_modules_detects_an_added_cycle() {
    for import in ["use super::problem::Problem;", "use crate::search::{Term};"] {
        let mut sources = read_search_modules();
        sources.insert(vec!["search".to_owned(), "terms".to_owned()], import.to_owned());
        let modules = find_unsortable_modules(build_graph(&sources));
        assert!(modules.contains(&"search::terms".to_owned()), "{import}");
    }
}
