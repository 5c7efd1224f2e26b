//! A model's trainable parameters: choosing them, their gradients, and what they become.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Gradients, Tensor};
use fulmen_kernels::{Ops, to_vec};

use super::{Layer, TextModel};
use crate::pass::LayerPass;
use crate::plan::{EMBEDDING, HEAD};
use crate::{Checkpoint, Input};

/// A flat tensor for each trainable parameter, by name.
pub type Parameters = BTreeMap<String, Tensor<1>>;
pub(crate) type Names = HashMap<ParamId, String>;

/// What is done with one trainable parameter of any rank.
trait Visit {
    fn visit<const D: usize>(&mut self, name: &str, value: Tensor<D>);
}

struct Trainable<'a, V>(&'a Names, V);

impl<V: Visit> ModuleVisitor for Trainable<'_, V> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        self.0
            .get(&parameter.id)
            .into_iter()
            .for_each(|name| self.1.visit(name, parameter.val()));
    }
}

/// New values for the trainable parameters, and the ops that move each to its parameter's device.
struct Replacements<'a> {
    values: &'a Parameters,
    ops: &'a Ops,
}

impl ModuleMapper for Trainable<'_, Replacements<'_>> {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(name) = self.0.get(&parameter.id) else {
            return parameter;
        };
        let Replacements { values, ops } = self.1;
        parameter.map(|old| {
            let moved = ops.move_to(values[name].clone(), &old.device());
            moved.reshape(old.dims()).autodiff().require_grad()
        })
    }
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.without_autodiff().flatten(0, D - 1)
}

impl Visit for Parameters {
    fn visit<const D: usize>(&mut self, name: &str, value: Tensor<D>) {
        self.insert(name.into(), flat(value));
    }
}

impl Visit for (Gradients, &mut Parameters) {
    fn visit<const D: usize>(&mut self, name: &str, value: Tensor<D>) {
        let Some(gradient) = value.grad_remove(&mut self.0).map(flat) else {
            return;
        };
        let sum = self
            .1
            .remove(name)
            .into_iter()
            .fold(gradient, |gradient, sum| sum + gradient);
        self.1.insert(name.into(), sum);
    }
}

impl Visit for Vec<String> {
    fn visit<const D: usize>(&mut self, name: &str, _: Tensor<D>) {
        self.extend((D == 2).then(|| name.into()));
    }
}

impl TextModel {
    /// Builds the model with every weight trainable. Of the embedding and the head, only the given rows are: no other
    /// row has a gradient.
    pub fn load_trainable(
        checkpoint: &Checkpoint,
        ops: &Ops,
        token_ids: &[u32],
        label_ids: &[u32],
    ) -> Self {
        let names = RefCell::default();
        let mut model = Self::build(checkpoint, ops, Some(&names));
        model.names = names.into_inner();
        let tied_ids = if model.lm_head.is_none() {
            label_ids
        } else {
            &[]
        };
        model.names.insert(
            model
                .embed_tokens
                .train_rows(token_ids.iter().chain(tied_ids).copied(), ops)
                .id,
            EMBEDDING.into(),
        );
        if model.lm_head.is_some() {
            model.train_head_rows(label_ids);
        }
        model
    }

    /// Makes these rows of the head trainable, apart from the embedding's.
    pub fn train_head_rows(&mut self, label_ids: &[u32]) {
        let ops = self.ops.clone();
        let id = self
            .own_head()
            .train_rows(label_ids.iter().copied(), &ops)
            .id;
        self.names.insert(id, HEAD.into());
    }

    /// Each trained row of the head: its token, and what has been added to it.
    pub fn head_changes(&self) -> Vec<(usize, Vec<f32>)> {
        self.lm_head
            .iter()
            .flat_map(|head| head.changes())
            .collect()
    }

    fn each<V: Visit>(&self, visit: V) -> V {
        let mut visitor = Trainable(&self.names, visit);
        self.visit(&mut visitor);
        visitor.1
    }

    /// The current values.
    pub fn parameters(&self) -> Parameters {
        self.each(Parameters::new())
    }

    /// The names of the parameters that are matrices.
    pub fn matrix_names(&self) -> Vec<String> {
        self.each(Vec::new())
    }

    /// The model with other values for all of its [`parameters`](Self::parameters).
    pub fn with_parameters(self, values: &Parameters) -> Self {
        let names = self.names.clone();
        let ops = self.ops.clone();
        self.map(&mut Trainable(&names, Replacements { values, ops: &ops }))
    }

    /// The model as it is now, for passes that need no gradient.
    pub fn frozen(&self) -> Self {
        self.valid()
    }

    /// `base` with the weights of a model from [`load_trainable`](Self::load_trainable).
    pub fn to_checkpoint(&self, base: &Checkpoint) -> Checkpoint {
        let values = self.parameters().into_iter().map(|(name, values)| {
            let changes = match name.as_str() {
                EMBEDDING => self.embed_tokens.changes(),
                HEAD => self.head_changes(),
                _ => return (name, to_vec(values)),
            };
            let mut values = base.values(&name);
            for (id, change) in changes {
                values[id * change.len()..]
                    .iter_mut()
                    .zip(change)
                    .for_each(|(value, change)| *value += change);
            }
            (name, values)
        });
        base.with_trained(values)
    }

    /// Adds the gradients of `loss` to `sums`.
    pub fn add_gradients(&self, loss: Tensor<1>, sums: &mut Parameters) {
        self.each((loss.backward(), sums));
    }

    /// Adds the gradients of a `loss` of the final hidden states to `sums`. It keeps only each layer's input, and runs
    /// each layer again on the way back. No graph then spans two devices.
    pub fn add_gradients_by_layer(
        &self,
        input: Input,
        loss: impl FnOnce(Tensor<2>) -> Tensor<1>,
        sums: &mut Parameters,
    ) {
        let through = |layers: &[Layer], index: usize, hidden: Tensor<2>| {
            let mut pass = LayerPass::new(self.ops.of_layer(index), &input);
            if index + 1 == layers.len() {
                pass.narrow_to(input.outputs);
            }
            pass.carried = input
                .carried
                .as_ref()
                .map(|carried| carried.0[index].clone());
            layers[index].forward(hidden, &mut pass)
        };
        let (frozen, mut hiddens) = (
            self.layers.valid(),
            vec![input.embeddings.clone().without_autodiff()],
        );
        for index in 0..frozen.len() {
            hiddens[index] = self.ops.of_layer(index).hold(hiddens[index].clone());
            hiddens.push(through(&frozen, index, hiddens[index].clone()));
        }
        hiddens[frozen.len()] = self.ops.hold(hiddens[frozen.len()].clone());
        let mut next_leaf = || {
            hiddens
                .pop()
                .expect("one for each layer, and one more")
                .autodiff()
                .require_grad()
        };
        let mut back = |loss: Tensor<1>, leaf: Tensor<2>| {
            let mut gradients = loss.backward();
            let upstream = leaf
                .grad_remove(&mut gradients)
                .expect("the loss depends on it");
            self.each((gradients, &mut *sums));
            upstream
        };
        let last = next_leaf();
        let mut upstream = back(loss(self.norm.forward(last.clone(), &self.ops)), last);
        for index in (0..frozen.len()).rev() {
            let (leaf, pull) = (next_leaf(), self.ops.of_layer(index).hold(upstream));
            let weighted = through(&self.layers, index, leaf.clone()) * pull;
            upstream = back(self.ops.of_layer(index).sum(weighted), leaf);
        }
        if input.embeddings.is_autodiff() {
            self.add_gradients(
                self.ops.sum(input.embeddings * self.ops.hold(upstream)),
                sums,
            );
        }
    }
}
