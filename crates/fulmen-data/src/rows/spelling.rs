//! Finds a name among others, although it was typed or saved in another way.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use unicode_normalization::UnicodeNormalization;

/// Unicode's block of full-width and half-width forms. Other compatibility characters, such as `²`,
/// stay as they are, because they may be all that tells two names apart.
const WIDTH_VARIANTS: RangeInclusive<char> = '\u{ff01}'..='\u{ffee}';
/// The soft hyphen, the zero-width space, the marks of direction, the word joiner and the
/// byte-order mark, which come along when text is pasted.
const INVISIBLE: [char; 6] = [
    '\u{ad}', '\u{200b}', '\u{200e}', '\u{200f}', '\u{2060}', '\u{feff}',
];

/// The text in NFC and in its usual width, with each run of whitespace as one space.
pub(super) fn normalize(text: &str) -> String {
    let mut narrow = String::with_capacity(text.len());
    for character in text.chars().filter(|c| !INVISIBLE.contains(c)) {
        if WIDTH_VARIANTS.contains(&character) {
            narrow.extend([character].into_iter().nfkc());
        } else {
            narrow.push(character);
        }
    }
    let words: Vec<&str> = narrow.split_whitespace().collect();
    words.join(" ").nfc().collect()
}

/// The [normalized](normalize) text in lower case, with plain quotation marks, and with a number in
/// its [plain form](plain_number).
pub(super) fn fold(text: &str) -> String {
    let folded = normalize(text)
        .to_lowercase()
        .replace(['‘', '’'], "'")
        .replace(['“', '”'], "\"");
    plain_number(&folded).unwrap_or(folded)
}

/// Undoes what spreadsheets and data frames do to a number: `2.0` is `2`, and `1,5` is `1.5`. Other
/// zeros stay, because `01` and `1.10` are codes, and `1,000` may be a thousand.
fn plain_number(text: &str) -> Option<String> {
    let (sign, unsigned) = match text.strip_prefix(['-', '−']) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (whole, fraction) = unsigned.split_once(['.', ',']).unwrap_or((unsigned, "0"));
    if !is_digits(whole) || !is_digits(fraction) || fraction.len() == 3 {
        return None;
    }
    if fraction.bytes().all(|digit| digit == b'0') {
        Some(format!("{sign}{whole}"))
    } else {
        Some(format!("{sign}{whole}.{fraction}"))
    }
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The ways to compare two names, from the strictest to the loosest.
const COMPARED_FORMS: [fn(&str) -> String; 3] = [str::to_owned, normalize, fold];

/// The names that a text stands for, by their positions.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum NameMatch {
    One(usize),
    /// The first two of several names.
    Several(usize, usize),
}

/// A list of names, in which a search takes the same time however long the list is.
#[derive(Debug)]
pub(super) struct NameIndex {
    names: Vec<String>,
    /// A table for each of [`COMPARED_FORMS`], which is built when it is first needed.
    tables: [OnceLock<HashMap<String, NameMatch>>; COMPARED_FORMS.len()],
}

impl NameIndex {
    pub fn new(names: Vec<String>) -> Self {
        Self {
            names,
            tables: Default::default(),
        }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether `text` is exactly one of the names.
    pub fn contains(&self, text: &str) -> bool {
        self.find_by(0, text).is_some()
    }

    /// The names that equal `text` in the strictest way that any of them does.
    pub fn find(&self, text: &str) -> Option<NameMatch> {
        (0..COMPARED_FORMS.len()).find_map(|form| self.find_by(form, text))
    }

    /// `form` is an index in [`COMPARED_FORMS`].
    fn find_by(&self, form: usize, text: &str) -> Option<NameMatch> {
        if self.names.is_empty() {
            return None;
        }
        let form_of = COMPARED_FORMS[form];
        let table = self.tables[form].get_or_init(|| self.table_by(form_of));
        table.get(&form_of(text)).copied()
    }

    fn table_by(&self, form_of: fn(&str) -> String) -> HashMap<String, NameMatch> {
        let mut table = HashMap::with_capacity(self.names.len());
        for (index, name) in self.names.iter().enumerate() {
            let found = table.entry(form_of(name)).or_insert(NameMatch::One(index));
            if let NameMatch::One(first) = *found
                && first != index
            {
                *found = NameMatch::Several(first, index);
            }
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn spellings_of_one_name_fold_alike() {
        for (typed, name) in [
            ("Cafe\u{301}", "café"),
            ("ＳＨＩＰ", "ship"),
            ("ｶﾞｽ", "ガス"),
            ("\u{200b}not\u{a0} sure ", "not sure"),
            ("don’t know", "don't know"),
            ("２.0", "2"),
            ("−1,00", "-1"),
            ("1,5", "1.5"),
        ] {
            assert_eq!(fold(typed), name);
        }
    }

    #[test]
    fn codes_stay_as_they_are() {
        for code in ["01", "007", "1.10", "1,000", "1.000", "1e3", "50%", "m²"] {
            assert_eq!(fold(code), code);
        }
    }

    /// [`NameIndex::find`] without its tables.
    fn find_by_scanning(names: &[String], text: &str) -> Option<NameMatch> {
        COMPARED_FORMS.into_iter().find_map(|form_of| {
            let mut equal = (0..names.len()).filter(|&at| form_of(&names[at]) == form_of(text));
            let first = equal.next()?;
            Some(match equal.next() {
                Some(second) => NameMatch::Several(first, second),
                None => NameMatch::One(first),
            })
        })
    }

    const NAME: &str = "[eEé\u{301}ｅ10. ]{1,2}";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn the_tables_find_what_a_scan_finds(
            names in prop::collection::vec(NAME, 1..12),
            text in NAME
        ) {
            let found = NameIndex::new(names.clone()).find(&text);
            prop_assert_eq!(found, find_by_scanning(&names, &text));
        }
    }
}
