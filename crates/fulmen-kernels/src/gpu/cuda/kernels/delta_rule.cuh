// The arguments that the kernels of the gated delta rule share. launchers/delta_rule.rs has the
// same structs.

struct DeltaInputs {
    // `[tokens, key_heads × KEY_DIM]`, with rows that are `key_stride` apart.
    const float *queries;
    const float *keys;
    // `[tokens, value_heads × VALUE_DIM]`, with rows that are `value_stride` apart.
    const float *values;
    // `g` and `β`: `[tokens, value_heads]`
    const float *log_decay;
    const float *beta;
    unsigned key_stride;
    unsigned value_stride;
    unsigned tokens;
    unsigned key_heads;
    unsigned value_heads;

    DEVICE unsigned value_width() const { return value_heads * VALUE_DIM; }
    // Consecutive value heads share a head of queries and keys.
    DEVICE unsigned key_start(unsigned head) const {
        return head * key_heads / value_heads * KEY_DIM;
    }
    // Where a head's state starts in `[slots, value_heads, KEY_DIM, VALUE_DIM]`.
    DEVICE size_t state_start(unsigned slot, unsigned head) const {
        return (size_t(slot) * value_heads + head) * KEY_DIM * VALUE_DIM;
    }
};

// For training, each branch of the token tree is cut into segments, and the state at the end of
// each is kept in the slot of the same index.
struct Segment {
    unsigned first_token;
    unsigned end_token;
    // The segment that this one continues, and the last one that continues it.
    unsigned parent;
    unsigned last_child;
};

constexpr unsigned NO_SEGMENT = 0xffffffff;
