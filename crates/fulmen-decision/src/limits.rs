//! The limits on a request that hold for every model and profile.

/// The most bytes of text in a request, be it an HTTP body, a file or a dataset row.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

/// The most bytes in a request with its images. It allows four of the largest images, in base64.
pub const MAX_BODY_BYTES: usize = 112 << 20;

/// The most questions in a request.
pub const MAX_QUESTIONS: usize = 1024;

/// The most tokens in all of a request's prompts together. Each prompt repeats the record, so this
/// is what bounds a request's work and memory. The first reads, the second reads and the box
/// questions are each held to this limit separately.
pub const MAX_REQUEST_TOKENS: usize = 1 << 23;

/// The most images in a request that a profile can allow.
pub const MAX_IMAGES: usize = 16;

/// The most tokens for one image. This is the largest area that Qwen3.5's image processor accepts.
pub const MAX_IMAGE_TOKENS: usize = 16_384;

/// The most bytes in the name by which a request's text refers to an asset.
pub const MAX_ASSET_REFERENCE_BYTES: usize = 1024;

/// The most tokens of analysis before a reasoned answer, as in H2O's client.
pub const MAX_ANALYSIS_TOKENS: usize = 256;
