//! What a warm server asks of an H100 for one pass of a published model. These tests only count
//! calls, and run no kernel.

use super::published::{Published, Storage};
use super::*;
use crate::images::{about, uri};

const MODES: [&str; 2] = ["causal", "bidirectional"];
/// The mean length of a prompt in JevBench's public items.
const PROMPT_TOKENS: usize = 650;
/// The host waits only for the logits.
const MAX_WAITS: usize = 1;
/// Work crosses between the two streams at the ends of a pass, and not in each layer.
const MAX_CROSSINGS: usize = 16;

/// A server that has warmed up, and the machine that it runs on.
struct WarmServer {
    // The server ends before its machine's folder is removed.
    server: Server,
    machine: Machine,
    model: Published,
    storage: Storage,
}

fn count(events: &[Event], kind: &str) -> usize {
    events.iter().filter(|event| event.kind == kind).count()
}

impl WarmServer {
    fn start(model: Published, storage: Storage, change: impl FnOnce(&mut Value)) -> Self {
        let machine = Machine::new(Mode::Count);
        let folder = model.write(&machine.scratch, storage, change);
        let server = machine.serve(&folder, &["--device", "cuda", "--context", "8192"]);
        Self {
            server,
            machine,
            model,
            storage,
        }
    }

    /// Sends a request, asserts that it needs no new memory or kernel, and returns its events.
    #[track_caller]
    fn events_of(&self, body: &Value, mode: &str, case: &str) -> Vec<Event> {
        let body = with(body, json!({"attention_mode": mode}));
        let events = self.machine.events_during(|| {
            assert_eq!(self.server.ask(&body)["attention_mode"], mode, "{case}");
        });
        for event in &events {
            let is_cold = ["allocated", "compiled", "loaded"].contains(&event.kind.as_str());
            assert!(
                !is_cold,
                "{:?} {:?}, {case}, {mode}: {event:?}",
                self.model, self.storage
            );
        }
        events
    }

    /// A request with one question, whose prompt has exactly [`PROMPT_TOKENS`] tokens.
    fn typical_request(&self, seed: usize) -> Value {
        let shortest = self.server.ask(&sized_request(seed, 0, 1));
        let frame_tokens = shortest["usage"]["input_tokens"].as_u64().unwrap() as usize;
        // Another seed of one digit keeps the length, and shares no cached record.
        sized_request(seed + 1, PROMPT_TOKENS - frame_tokens, 1)
    }

    fn check_typical_request(&self, seed: usize, mode: &str) {
        let events = self.events_of(&self.typical_request(seed), mode, "a typical request");
        let products = count(&events, "multiplied");
        let launches = count(&events, "launched") + products;
        let waits = count(&events, "waited");
        let crossings = count(&events, "ordered");
        let summary = format!(
            "{:?} {:?} {mode}: {launches} launches, of which {products} are products; \
             {waits} waits and {crossings} crossings",
            self.model, self.storage
        );
        println!("{summary}");

        let (layers, max_launches) = match self.model {
            Published::Qwen4B => (32, 350),
            Published::Gemma31B => (60, 600),
        };
        // Each layer has two products for its mixer, and two for its MLP.
        assert!((4 * layers..=max_launches).contains(&launches), "{summary}");
        assert_eq!(count(&events, "read"), 1, "{summary}");
        assert!((1..=MAX_WAITS).contains(&waits), "{summary}");
        assert!(crossings <= MAX_CROSSINGS, "{summary}");
        assert!(
            !events
                .iter()
                .any(|event| event.is_launch_of("unpack_kernel")),
            "{summary}"
        );
        let fp8_products = events.iter().filter(|event| event.is_fp8_product()).count();
        match self.storage {
            Storage::Bf16 => assert_eq!(fp8_products, 0, "{summary}"),
            Storage::Fp8 => assert_eq!(fp8_products, 4 * layers, "{summary}"),
        }
    }

    fn check_other_sizes(&self, mode: &str) {
        // Each pair is a record's length in tokens, and a number of questions. Two-way prompts
        // share no tokens, and even so each request fits in one pass.
        for (tokens, questions) in [(1, 1), (7, 4), (33, 2), (190, 3), (517, 2), (1600, 1)] {
            let case = format!("{tokens} tokens and {questions} questions");
            let events = self.events_of(&sized_request(tokens, tokens, questions), mode, &case);
            assert_eq!(count(&events, "read"), 1, "{case}, {mode}");
        }
        for images in [
            &["wide.png"][..],
            &["tall.png"],
            &["colour.png", "tall.png"],
        ] {
            let uris: Vec<String> = images.iter().map(|name| uri(name)).collect();
            self.events_of(&about(json!(uris), json!({})), mode, &format!("{images:?}"));
        }
    }

    fn check(&self) {
        // Without these, the absence of such events later would prove nothing.
        for kind in ["allocated", "loaded", "waited", "ordered"] {
            assert!(!self.machine.events(kind).is_empty(), "nothing was {kind}");
        }
        // The other sizes come first, as `typical_request` sends a request that is not checked.
        for mode in MODES {
            self.check_other_sizes(mode);
        }
        for (index, mode) in MODES.into_iter().enumerate() {
            self.check_typical_request(2 * index + 2, mode);
        }
    }
}

/// No count depends on a width, and an unoptimized build is slow to load gigabytes.
fn check_with_small_widths(model: Published) {
    for storage in [Storage::Bf16, Storage::Fp8] {
        WarmServer::start(model, storage, |config| model.shrink_widths(config)).check();
    }
}

#[test]
fn the_4bs_layers_take_at_most_350_launches_and_one_wait() {
    check_with_small_widths(Published::Qwen4B);
}

#[test]
fn the_31bs_layers_take_at_most_600_launches_and_one_wait() {
    check_with_small_widths(Published::Gemma31B);
}

#[test]
fn thorough_the_whole_models_keep_to_the_same_counts() {
    for model in [Published::Qwen4B, Published::Gemma31B] {
        for storage in [Storage::Bf16, Storage::Fp8] {
            WarmServer::start(model, storage, |_| {}).check();
        }
    }
}
