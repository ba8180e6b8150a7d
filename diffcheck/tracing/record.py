"""What the tracer says of one tensor."""

from dataclasses import dataclass


@dataclass(slots=True)
class Summary:
    """A tensor in a few numbers. `min`, `max` and `mean` are those of its finite values, if it has any."""

    dtype: str
    shape: tuple[int, ...] | None
    elements: int
    nan: int
    inf: int
    zeros: int | None
    min: float | None
    max: float | None
    mean: float | None
    overflow: int | None = None  # float32 only: the values that float16 would make infinite
    underflow: int | None = None  # and those that it would make zero
    device: str = "cpu"
    name: str | None = None

    @property
    def is_finite(self) -> bool:
        return not self.nan and not self.inf

    def contents(self) -> str:
        counts = ((self.nan, "NaN"), (self.inf, "Inf"), (self.zeros, "zero" if self.zeros == 1 else "zeros"))
        parts = [f"{count} {what}" for count, what in counts if count]
        if self.min is not None and self.max is not None and self.zeros != self.elements:
            values = f"{self.min:.4g}" if self.min == self.max else f"from {self.min:.4g} to {self.max:.4g}"
            parts.append(f"{'' if self.is_finite else 'finite values '}{values}")
        size = f"{self.elements} elements" if self.shape is None else list(self.shape)
        return f"{f'{self.name}, ' if self.name else ''}{self.dtype} {size} on {self.device}: {', '.join(parts)}"


@dataclass(slots=True, kw_only=True)
class Record(Summary):
    """A summary of one op's result, with where the op ran."""

    event: str  # origin, echo, reached, range, tensor or unseen
    op: str
    role: str
    step: int | None
    module: str | None = None
    file: str | None = None  # with `line`, where the op was called; in the backward pass, its forward op
    line: int | None = None
    gradient_of: str | None = None  # in the backward pass, the forward op
    rule: str | None = None  # "file:line" in a backward rule or hook of the user's
    scale: float | None = None  # the loss scale in force
    inputs: tuple[Summary, ...] = ()  # of an origin
    # The rest is for comparing two runs, and is there only at level 3.
    number: int | None = None  # its place in the log, from 0
    reads: tuple[int, ...] = ()  # the numbers of the records that its operands come from
    operand_dtype: str | None = None  # the narrowest, if narrower than the result's
    rms: float | None = None
    sketch: tuple[float, ...] | None = None

    def place(self) -> str:
        parts = [self.op, self.role + (f" (the gradient of {self.gradient_of})" if self.gradient_of else "")]
        parts += [f"from {self.file} line {self.line}"] if self.file else []
        parts += [f"in module {self.module}"] if self.module else []
        return ", ".join(parts + ([] if self.step is None else [f"at step {self.step}"]))

    def __str__(self) -> str:
        lost = f"; in float16 {self.overflow} would overflow and {self.underflow} underflow"
        return f"{self.event}: {self.place()}: {self.contents()}{lost if self.event == 'range' else ''}"
