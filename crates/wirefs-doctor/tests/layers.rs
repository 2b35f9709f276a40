//! The doctor's modules import each other one way.

use std::fs;
use std::path::Path;

/// Each may use only those before it.
const LAYERS: [&str; 13] = [
    "units", "report", "gate", "host", "wire", "scratch", "agent", "verdict", "saved", "compare",
    "import", "render", "exam",
];

fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) if path.ends_with("tests.rs") => String::new(),
        Err(_) => fs::read_to_string(path)
            .or_else(|_| fs::read_to_string(path.with_extension("rs")))
            .unwrap(),
    }
}

#[test]
fn no_module_uses_one_above_it() {
    for (index, layer) in LAYERS.iter().enumerate() {
        let text = source(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer));
        for path in text.split("crate::").skip(1) {
            let names = match path.strip_prefix('{') {
                Some(list) => list.split('}').next().unwrap(),
                None => path.split([':', ';']).next().unwrap(),
            };
            let above = names.split(',').find(|name| LAYERS[index + 1..].contains(&name.trim()));
            assert_eq!(above, None, "used by {layer}");
        }
    }
}
