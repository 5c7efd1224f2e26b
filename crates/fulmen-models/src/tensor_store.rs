//! The text model's tensors by name, each with its spec.
//!
//! A *spec* is a tensor's names, shape and layout. A model's *plan* is the list of tensors that its
//! config implies.

use fulmen_formats::Matrix;
use indexmap::IndexMap;

use crate::tensor_spec::{Conversion, TensorSpec};

/// Tensors that have been checked against a model's plan, in the plan's order. Asking for a name
/// that is not in the plan is a bug, and panics.
#[derive(Clone, Debug)]
pub(crate) struct TensorStore {
    tensors: IndexMap<String, (TensorSpec, Matrix)>,
    /// Whether each spec's [`Conversion`] has yet to be applied, as in a transformers checkpoint.
    needs_conversion: bool,
}

impl TensorStore {
    pub fn new(tensors: Vec<(TensorSpec, Matrix)>, needs_conversion: bool) -> Self {
        let mut store = Self {
            tensors: IndexMap::new(),
            needs_conversion,
        };
        for (spec, matrix) in tensors {
            store.insert(spec, matrix);
        }
        store
    }

    pub fn insert(&mut self, spec: TensorSpec, matrix: Matrix) {
        self.tensors.insert(spec.name.clone(), (spec, matrix));
    }

    /// Replaces a tensor's values with others of the same dimensions.
    pub fn replace(&mut self, name: &str, matrix: Matrix) {
        let (_, stored) = &mut self.tensors[name];
        assert_eq!(matrix.dims(), stored.dims());
        *stored = matrix;
    }

    pub fn iter(&self) -> impl Iterator<Item = (&TensorSpec, &Matrix)> {
        self.tensors.values().map(|(spec, matrix)| (spec, matrix))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn spec(&self, name: &str) -> &TensorSpec {
        let (spec, _) = &self.tensors[name];
        spec
    }

    /// A tensor as it is stored, without its conversion.
    pub fn matrix(&self, name: &str) -> &Matrix {
        let (_, matrix) = &self.tensors[name];
        matrix
    }

    /// A tensor's values as the forward pass uses them, and as GGUF stores them.
    pub fn values(&self, name: &str) -> Vec<f32> {
        let mut values = self.matrix(name).to_f32();
        if self.needs_conversion {
            let conversion = self.spec(name).conversion;
            for value in &mut values {
                match conversion {
                    Conversion::None => {}
                    Conversion::PlusOne => *value += 1.0,
                    Conversion::NegativeExp => *value = -value.exp(),
                }
            }
        }
        values
    }
}
