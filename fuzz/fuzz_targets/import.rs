//! What `import` would write always loads.
#![no_main]

use drawthru::workflow::{Graph, Workflow, import};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(proposal) = import::propose(file) {
        let sidecar = toml::from_str(&proposal.sidecar_text()).unwrap();
        Workflow::new(
            "fuzzed",
            Graph::parse(&proposal.graph_text()).unwrap(),
            sidecar,
        )
        .unwrap();
    }
});
