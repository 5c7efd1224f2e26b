//! Attention without the score matrix.

mod backward;
mod forward;
mod tiles;

use std::sync::Arc;

use burn::tensor::Tensor;

use super::bridge::record;
use super::buffer::{Buffer, cubes, units};
pub use tiles::Tiles;
use tiles::Walk;

pub fn attention(
    inputs: [Tensor<2>; 3],
    head_dim: usize,
    scale: f32,
    mask: Arc<Tiles>,
) -> Tensor<2> {
    let [query, key, value] = inputs.each_ref().map(Buffer::of);
    let heads_of = move |side: &Buffer| side.dims()[1] / head_dim;
    let (queries, heads) = (query.dims()[0], heads_of(&query));
    let (output, log_totals) = (query.blank(query.dims()), query.blank([queries, heads]));
    forward::attention_kernel::launch(
        query.client(),
        cubes(mask.by_queries.tile_count() * heads),
        units(),
        query.argument(),
        key.argument(),
        value.argument(),
        mask.by_queries.tiles.argument(),
        mask.visible.argument(),
        mask.key_rows.argument(),
        output.argument(),
        log_totals.argument(),
        mask.by_queries.tile_count(),
        heads,
        heads_of(&key),
        scale,
        head_dim,
    );
    record(inputs, output.clone(), move |upstream| {
        let pulls = Buffer::of(
            &(upstream.tensor::<2>() * output.tensor())
                .reshape([queries * heads, head_dim])
                .sum_dim(1),
        );
        let gradients = |own: [&Buffer; 2], other: [&Buffer; 2], walk: &Walk, for_keys: bool| {
            let results = [own[0].dims(), if for_keys { own[1].dims() } else { [1, 1] }]
                .map(|dims| query.blank(dims));
            backward::gradient_kernel::launch(
                query.client(),
                cubes(walk.tile_count() * heads_of(own[0])),
                units(),
                own[0].argument(),
                own[1].argument(),
                other[0].argument(),
                other[1].argument(),
                log_totals.argument(),
                pulls.argument(),
                walk.tiles.argument(),
                walk.segments.argument(),
                mask.visible.argument(),
                mask.key_rows.argument(),
                results[0].argument(),
                results[1].argument(),
                walk.tile_count(),
                heads_of(own[0]),
                heads_of(other[0]),
                scale,
                head_dim,
                for_keys,
            );
            results
        };
        let [of_query, _] = gradients([&query, &upstream], [&key, &value], &mask.by_queries, false);
        let [of_key, of_value] = gradients(
            [&key, &value],
            [&query, &upstream],
            mask.by_keys(key.dims()[0]),
            true,
        );
        [of_query, of_key, of_value]
    })
}
