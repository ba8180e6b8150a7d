"""Why a failure is only a warning: a known deviation's name, or one of these."""

from diffcheck.core.verdict import BACKWARD_TWICE, FRESH_OUTPUTS, IMPRECISE, KEEPS_NAN, SAVED_LOGSUMEXP
from diffcheck.strategies.realistic import ROUNDED_ONCE

from .deviation import all_deviations

SHARED = "shared with the framework"
REFERENCE = "shared with the reference"
REFERENCE_NAN = "the reference gives NaN"
BEYOND_THE_EXAMPLE = "beyond the example"
ORIGINAL = "shared with the original"
MADE_UP_FOR = "made up for"
NO_DERIVATIVE = "no derivative by design"

_MEANINGS = {
    ROUNDED_ONCE: "less accurate than a kernel that works in float32 and rounds once, to nearest. Many sound kernels "
    'are; require=["rounded-once"] makes it an error.',
    KEEPS_NAN: "a NaN or an Inf that comes in is lost, or spreads further than in the reference. A lost one hides a "
    'divergence, and defeats loss scaling; require=["keeps-nan"] makes it an error.',
    BACKWARD_TWICE: "a second backward pass through the same graph gives other gradients, and doesn't raise. That "
    'breaks retain_graph=True; require=["backward-twice"] makes it an error.',
    FRESH_OUTPUTS: "a write to the one would change the other, which the reference doesn't do; "
    'require=["fresh-outputs"] makes it an error.',
    REFERENCE: "the reference itself does the same in this dtype. If the function should do better, mend both.",
    REFERENCE_NAN: "the reference gives NaN although no input is NaN, so nothing was judged there. Guard against it "
    "in both functions, or narrow the spec.",
    BEYOND_THE_EXAMPLE: "it takes values that the example doesn't show, although the reference accepts them: another "
    "sign, an option of 0, an empty segment or a repeated id. If the function must take them too, "
    "this is a fault: give an example that has them, or pass strict=True.",
    ORIGINAL: "the original loses as much in this dtype, so the cause is the dtype or torch's own kernel. Running "
    "this layer in float32 avoids it.",
    MADE_UP_FOR: "it differs from the original's, but what follows makes up for that, or is within rounding of it.",
    NO_DERIVATIVE: "its forward is a step function or the identity, so the backward is probably meant to differ from "
    "the derivative, as a straight-through estimator's or a gradient reversal's is.",
    IMPRECISE: "imprecise, but within a few roundoffs of the magnitudes that the op mixes, as FFT and Winograd "
    "convolutions and chunked scans are.",
    SAVED_LOGSUMEXP: "imprecise, as it is where probabilities are rebuilt from a saved logsumexp, whose rounding "
    "grows with the logits.",
}


def explanation(excuse: str) -> str:
    if known := next((each for each in all_deviations() if each.name == excuse), None):
        return f"known deviation {known.name}, seen with {known.seen}. {known.cause}"
    if known := next((each for each in all_deviations() if each.is_customary and each.custom == excuse), None):
        return f"{excuse}, which sound implementations in every framework have. {known.cause}"
    return _MEANINGS.get(excuse, excuse)
