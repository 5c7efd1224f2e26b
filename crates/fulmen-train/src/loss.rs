use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;
use fulmen_kernels::Ops;

use crate::Example;

/// The logit of a padding slot: it takes no probability, and stays finite when multiplied by a target of 0.
const ABSENT: f32 = -1e30;

/// The weighted sum of the cross-entropies between the targets and the softmax over each question's own options.
pub fn loss(ops: &Ops, logits: Tensor<1>, examples: &[Example]) -> Tensor<1> {
    // Questions differ in their options, and options in their tokens, so both are padded.
    let by_option = |example: &Example| {
        Vec::from_iter(
            example
                .prompt
                .label_options
                .chunk_by(usize::eq)
                .map(<[_]>::len),
        )
    };
    let token_counts: Vec<Vec<usize>> = examples.iter().map(by_option).collect();
    let options = token_counts
        .iter()
        .map(Vec::len)
        .max()
        .expect("a step has a question");
    let tokens = *token_counts
        .iter()
        .flatten()
        .max()
        .expect("an option has a token");
    let [padding] = logits.dims();
    let mut slots = vec![padding; examples.len() * options * tokens];
    let mut targets = vec![0.0; examples.len() * options];
    let mut next_logit = 0..;
    for (question, (example, counts)) in examples.iter().zip(&token_counts).enumerate() {
        for (cell, (&count, &share)) in
            (question * options..).zip(counts.iter().zip(&example.target))
        {
            slots[cell * tokens..][..count]
                .iter_mut()
                .zip(&mut next_logit)
                .for_each(|(slot, logit)| *slot = logit);
            targets[cell] = (share * example.weight) as f32;
        }
    }
    let padded = ops.join(vec![logits, ops.tensor(vec![ABSENT], [1]).autodiff()], 0);
    let by_token = ops
        .select(padded, &slots)
        .reshape([examples.len() * options, tokens]);
    let largest = by_token.clone().detach().max_dim(1);
    let option_logits = (by_token - largest.clone()).exp().sum_dim(1).log() + largest;

    let shape = [examples.len(), options];
    -ops.sum(log_softmax(option_logits.reshape(shape), 1) * ops.tensor(targets, shape))
}
