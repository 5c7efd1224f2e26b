//! The kernels that the vision towers ask the driver to load. These tests run no kernel.

use super::*;
use crate::devices::kernel_sources::{cuda_cpp_kernels, device_functions};
use crate::images::{SMALL_IMAGES, VISION_ARCHITECTURES, uri};

fn request_with_image(seed: usize, name: &str) -> Value {
    with(&sized_request(seed, 9, 2), json!({"images": [uri(name)]}))
}

/// The names of the kernels of Burn's that `fulmen decide` loads for `request`.
fn kernels_of_burn(architecture: &str, request: &Value) -> Vec<String> {
    let machine = Machine::new(Mode::Count);
    let flags = [["--device", "cuda"], SMALL_IMAGES].concat();
    machine.decide(&fixture(architecture), &flags, request);
    let loaded = machine.events("loaded");
    assert!(loaded.len() > 5, "{loaded:?}");
    let ours = device_functions();
    let mut names: Vec<String> = loaded.into_iter().map(|kernel| kernel.subject).collect();
    names.retain(|name| !ours.iter().any(|function| name.starts_with(&function.name)));
    names.retain(|name| !cuda_cpp_kernels().contains(name));
    names
}

/// Burn chooses among a kernel's variants by a tensor's sizes and by timing, so no warm-up is sure
/// to compile the variant that an image needs.
#[test]
fn an_image_needs_no_kernel_of_burn_that_text_does_not() {
    for architecture in VISION_ARCHITECTURES {
        let for_text = kernels_of_burn(architecture, &sized_request(0, 9, 2));
        for name in kernels_of_burn(architecture, &request_with_image(0, "wide.png")) {
            assert!(for_text.contains(&name), "{architecture}: {name}");
        }
    }
}

#[test]
fn a_warm_server_compiles_nothing_for_images_of_any_size() {
    for architecture in VISION_ARCHITECTURES {
        let machine = Machine::new(Mode::Count);
        let server = machine.serve(&fixture(architecture), &[]);
        assert_eq!(server.health()["kernels"], "cubecl-bf16");
        let loaded = machine.events("loaded").len();
        for (seed, name) in ["wide.png", "tall.png", "colour.png"].iter().enumerate() {
            server.ask(&request_with_image(seed, name));
        }
        let loaded_after_warm_up = &machine.events("loaded")[loaded..];
        assert!(
            loaded_after_warm_up.is_empty(),
            "{architecture}: {loaded_after_warm_up:?}"
        );
    }
}
