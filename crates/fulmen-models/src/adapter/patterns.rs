//! PEFT's rules for matching a module's name: which modules have a LoRA branch, and which of them
//! have a rank or an alpha of their own.
//!
//! A module's name is the one that it has in the adapter's file, such as
//! `model.layers.0.mlp.up_proj`.

use fancy_regex::Regex;
use indexmap::IndexMap;
use serde::Deserialize;

use super::error::AdapterError;

/// Each pattern is tried on each module. The largest models have about a thousand modules.
const MAX_PATTERNS: usize = 4096;
/// The value of `target_modules` that stands for every linear layer except the head.
const ALL_LINEAR: &str = "all-linear";

/// A regular expression that must match from the start of a name, as in Python's `re.match`.
#[derive(Clone, Debug)]
struct Pattern {
    /// The option that it came from, for errors.
    key: &'static str,
    regex: Regex,
}

impl Pattern {
    fn new(key: &'static str, expression: &str) -> Result<Self, AdapterError> {
        let regex = Regex::new(&format!("^(?:{expression})")).map_err(unusable(key))?;
        Ok(Self { key, regex })
    }

    fn matches(&self, module: &str) -> Result<bool, AdapterError> {
        self.regex.is_match(module).map_err(unusable(self.key))
    }
}

fn unusable(key: &'static str) -> impl Fn(fancy_regex::Error) -> AdapterError {
    move |cause| AdapterError::Pattern {
        key,
        cause: Box::new(cause),
    }
}

fn check_count(key: &'static str, count: usize) -> Result<(), AdapterError> {
    if count > MAX_PATTERNS {
        let limit = MAX_PATTERNS;
        return Err(AdapterError::TooManyPatterns { key, count, limit });
    }
    Ok(())
}

/// `rank_pattern` or `alpha_pattern`: values for the modules whose last components match a key.
#[derive(Clone, Debug, Default)]
pub(super) struct ModuleValues<T> {
    /// The keys and values, in the file's order.
    pub entries: Vec<(String, T)>,
    /// The pattern of each entry.
    patterns: Vec<Pattern>,
}

impl<T: Copy> ModuleValues<T> {
    pub fn new(key: &'static str, entries: IndexMap<String, T>) -> Result<Self, AdapterError> {
        check_count(key, entries.len())?;
        let patterns = entries
            .keys()
            .map(|ending| Pattern::new(key, &format!(r"(.*\.)?({ending})$")))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            entries: entries.into_iter().collect(),
            patterns,
        })
    }

    /// The value of the first key that matches.
    pub fn get(&self, module: &str) -> Result<Option<T>, AdapterError> {
        for (pattern, (_, value)) in self.patterns.iter().zip(&self.entries) {
            if pattern.matches(module)? {
                return Ok(Some(*value));
            }
        }
        Ok(None)
    }
}

/// An option that holds either one value or a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "one value, or a list of such values")]
pub(super) enum OneOrList<T> {
    One(T),
    List(Vec<T>),
}

impl<T> OneOrList<T> {
    fn into_list(self) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::List(values) => values,
        }
    }
}

/// `target_modules` or `exclude_modules`.
#[derive(Clone, Debug)]
enum ModuleSet {
    /// A string is a regular expression for whole names.
    Matching(Pattern),
    /// Each entry of a list is a name's last components.
    EndingIn(Vec<String>),
}

impl ModuleSet {
    fn new(key: &'static str, value: OneOrList<String>) -> Result<Self, AdapterError> {
        Ok(match value {
            OneOrList::One(whole) => Self::Matching(Pattern::new(key, &format!("(?:{whole})$"))?),
            OneOrList::List(endings) => Self::EndingIn(endings),
        })
    }

    fn contains(&self, module: &str) -> Result<bool, AdapterError> {
        match self {
            Self::Matching(pattern) => pattern.matches(module),
            Self::EndingIn(endings) => Ok(endings.iter().any(|ending| ends_in(module, ending))),
        }
    }
}

/// Whether `ending` is the last components of `module`, or all of them.
pub(super) fn ends_in(module: &str, ending: &str) -> bool {
    module
        .strip_suffix(ending)
        .is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

/// The options that choose the adapted modules, as the file has them.
#[derive(Deserialize)]
pub(super) struct TargetOptions {
    target_modules: Option<OneOrList<String>>,
    exclude_modules: Option<OneOrList<String>>,
    layers_to_transform: Option<OneOrList<usize>>,
    layers_pattern: Option<OneOrList<String>>,
}

/// Decides which modules PEFT gives a LoRA branch.
#[derive(Clone, Debug)]
pub(super) struct Targets {
    included: ModuleSet,
    excluded: Option<ModuleSet>,
    /// The adapted layers, or none for all of them.
    layers: Vec<usize>,
    /// Each of these finds a layer's index in a name, as the group `layer`.
    layer_patterns: Vec<Pattern>,
}

impl Targets {
    /// Returns `None` without `target_modules`. PEFT's default then depends on the architecture.
    pub fn new(options: TargetOptions) -> Result<Option<Self>, AdapterError> {
        let included = match options.target_modules {
            None => return Ok(None),
            Some(OneOrList::One(name)) if name.eq_ignore_ascii_case(ALL_LINEAR) => {
                OneOrList::One("(?!lm_head$).*".to_owned())
            }
            Some(included) => included,
        };
        let excluded = options
            .exclude_modules
            .map(|excluded| ModuleSet::new("exclude_modules", excluded))
            .transpose()?;
        let layers = options.layers_to_transform.map(OneOrList::into_list);
        let containers = options.layers_pattern.map(OneOrList::into_list);
        Ok(Some(Self {
            included: ModuleSet::new("target_modules", included)?,
            excluded,
            layers: layers.unwrap_or_default(),
            layer_patterns: layer_patterns(containers.unwrap_or_default())?,
        }))
    }

    pub fn contains(&self, module: &str) -> Result<bool, AdapterError> {
        if let Some(excluded) = &self.excluded
            && excluded.contains(module)?
        {
            return Ok(false);
        }
        if !self.included.contains(module)? {
            return Ok(false);
        }
        // `layers_to_transform` limits only the modules that a list names by their endings.
        let ModuleSet::EndingIn(endings) = &self.included else {
            return Ok(true);
        };
        if self.layers.is_empty() || endings.iter().any(|ending| ending == module) {
            return Ok(true);
        }
        let layer = self.layer_of(module)?;
        Ok(layer.is_some_and(|layer| self.layers.contains(&layer)))
    }

    fn layer_of(&self, module: &str) -> Result<Option<usize>, AdapterError> {
        for Pattern { key, regex } in &self.layer_patterns {
            if let Some(groups) = regex.captures(module).map_err(unusable(key))? {
                let index = groups.name("layer");
                return Ok(index.and_then(|index| index.as_str().parse().ok()));
            }
        }
        Ok(None)
    }
}

/// The patterns for `layers_pattern`, which names the lists that hold the layers. Without any name,
/// the first number in a module's name is its layer.
fn layer_patterns(mut containers: Vec<String>) -> Result<Vec<Pattern>, AdapterError> {
    let key = "layers_pattern";
    check_count(key, containers.len())?;
    containers.retain(|container| !container.is_empty());
    if containers.is_empty() {
        containers.push("[^.]*".to_owned());
    }
    containers
        .iter()
        .map(|container| Pattern::new(key, &format!(r"(?:^|.*?\.){container}\.(?P<layer>\d+)\.")))
        .collect()
}
