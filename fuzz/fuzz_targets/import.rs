//! Any file is converted and traced or else refused, and what `import` would write always loads.
#![no_main]

use std::sync::LazyLock;

use drawthru::workflow::{Graph, Installed, Sidecar, Workflow, import};

static INSTALLED: LazyLock<Installed> = LazyLock::new(|| {
    Installed::parse(include_bytes!(
        "../../tests/fixtures/recorded/object_info.json"
    ))
    .unwrap()
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let context = import::Context {
        installed: Some(&INSTALLED),
        ..Default::default()
    };
    if let Ok(proposal) = import::read(file).and_then(|json| import::propose(&json, &context)) {
        let sidecar: Sidecar = toml::from_str(&proposal.sidecar_text()).unwrap();
        let graph = Graph::parse(&proposal.graph_text()).unwrap();
        Workflow::new("fuzzed", graph, &sidecar.parameters)
            .unwrap()
            .with(&sidecar)
            .flaws(&INSTALLED);
    }
});
