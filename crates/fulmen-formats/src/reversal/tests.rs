//! Reversals give back the exact bytes, keep no more than they must, and survive damage.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn only_the_replaced_values_of_an_object_are_kept() {
    let old = "\u{feff}{\"a\": 0.80, \"key\": \"secret\", \"b\": {\"url\": \"x\", \"c\": 1e0}}\r\n";
    let new = old.replace("0.80", "2").replace("1e0", "3, \"d\": 4");
    let reversal = Reversal::of_text(Some(old), &new);
    let kept: Vec<Vec<u8>> = reversal
        .splices
        .iter()
        .filter_map(Splice::replaced)
        .collect();
    assert_eq!(kept, [&b"0.80"[..], b"1e0", b"}"]);
    assert_eq!(
        reversal.restore(new.as_bytes()).unwrap().head,
        old.as_bytes()
    );
}

/// JSON texts with few distinct keys, so that two of them share, repeat and reorder keys.
fn json_texts() -> impl Strategy<Value = String> {
    let leaves = prop::sample::select(vec!["1", "1.0", "\"é\"", "[1, {}]", "null"]);
    leaves
        .prop_map(String::from)
        .prop_recursive(3, 16, 4, |values| {
            prop::collection::vec(("[a-c]", "[ \n]?", values), 0..4).prop_map(|members| {
                let members: Vec<String> = members
                    .iter()
                    .map(|(key, space, value)| format!("\"{key}\":{space}{value}"))
                    .collect();
                format!("{{{}}}", members.join(","))
            })
        })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 256,
        ..Default::default()
    })]

    #[test]
    fn any_text_is_restored_from_a_stored_reversal(
        old in prop_oneof![4 => json_texts(), 1 => "(?s).{0,8}"],
        new in json_texts(),
    ) {
        let stored = serde_json::to_string(&Reversal::of_text(Some(&old), &new)).unwrap();
        let reversal: Reversal = serde_json::from_str(&stored).unwrap();
        prop_assert!(reversal.after.matches(new.as_bytes()));
        prop_assert_eq!(reversal.restore(new.as_bytes()).unwrap().head, old.as_bytes());
    }

    #[test]
    fn a_damaged_reversal_restores_the_right_bytes_or_none(
        at in prop_oneof![0..24usize, Just(usize::MAX)],
        length in prop_oneof![0..24usize, Just(usize::MAX)],
        index in 0..2usize,
    ) {
        let old = r#"{"a": 1, "b": 2}"#;
        let new = r#"{"a": 33, "b": 44}"#;
        let mut reversal = Reversal::of_text(Some(old), new);
        reversal.splices[index].at = at;
        reversal.splices[index].length = length;
        if let Some(restored) = reversal.restore(new.as_bytes()) {
            prop_assert_eq!(restored.head, old.as_bytes());
        }
    }
}
