"""A draft replica's copies of its targets' requests, on the host and in the rows of its device."""

from outrider.params import SamplingParams
from outrider.sampling.options import SamplingOptions
from outrider.sampling.sampler import Sampler
from outrider.speculation_params import Speculation, Verifier
from outrider.speculative.drafters.base import DraftJob
from outrider.speculative.remote.messages import NewRequest, Work
from outrider.step.kernels import StepKernels, as_ints

# The fields of SamplingParams that a draft samples by.
_INTEGERS = ("min_tokens", "top_k")
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_ADAPTIVE = Speculation()


def describe_request(job: DraftJob) -> NewRequest:
    """For the target."""
    sampler, params = job.sampler, job.sampler.params
    options: dict[str, object] = {name: int(getattr(params, name)) for name in _INTEGERS}
    options["top_k"] = min(int(params.top_k), 2**31)  # any integer is allowed, but not any can be sent
    options |= {name: float(getattr(params, name)) for name in _NUMBERS}
    options["logit_bias"] = {int(token): float(bias) for token, bias in params.logit_bias.items()}
    sampling = options, sampler.seed, sampler.num_prompt_tokens, tuple(sampler.end_tokens)
    return NewRequest(job.request_id, job.scope, job.is_forgotten, *sampling, job.wants_base)


class RemoteRequests:
    """A request that finds no free row, or is too long for one, gets no trees."""

    def __init__(self, kernels: StepKernels, max_length: int) -> None:
        self._kernels = kernels
        self._max_length = max_length
        self._free_rows = list(range(kernels.num_rows))
        self._with_rows: set[str] = set()

    def has_row(self, job: DraftJob) -> bool:
        return job.request_id in self._with_rows

    def update(self, jobs: dict[str, DraftJob], work: Work) -> list[DraftJob]:
        """Adds the call's new requests to a target's jobs. Returns those of the call, brought up to date."""
        for new in work.new:
            sampler = Sampler(SamplingParams(**new.options), new.seed, new.num_prompt_tokens, frozenset(new.end_tokens))
            job = jobs[new.request_id] = DraftJob(new.request_id, [], (), new.scope, sampler, _ADAPTIVE, ())
            job.is_forgotten, job.wants_base = new.is_forgotten, new.wants_base
        own, tokens, end = [jobs[request_id] for request_id in work.request_ids], work.tokens.tolist(), 0
        rows, counts, appended = [], [], []
        for index, (job, count, depth) in enumerate(zip(own, work.counts.tolist(), work.depths.tolist(), strict=True)):
            added, end = tokens[end : end + count], end + count
            job.tokens += added
            job.index, job.min_length, job.max_length = index, len(job.tokens), len(job.tokens)
            job.shape = work.fixed_shapes.get(index) or (work.width,) * depth
            job.speculation = Speculation(shape=job.shape) if index in work.fixed_shapes else _ADAPTIVE
            if len(job.tokens) > self._max_length:
                self.release(job)
            elif self.has_row(job):
                rows.append(job.row)
                counts.append(count)
                appended += added
            elif self._free_rows:
                job.row = self._free_rows.pop()
                self._with_rows.add(job.request_id)
                options = SamplingOptions(job.sampler, job.sampler, Verifier.COUPLED, self._max_length)
                self._kernels.start_request(job.row, job.tokens, options)
        if appended:
            self._kernels.append_tokens(as_ints(rows), as_ints(counts), as_ints(appended))
        return own

    def release(self, job: DraftJob) -> None:
        if self.has_row(job):
            self._with_rows.remove(job.request_id)
            self._kernels.clear_request(job.row)
            self._free_rows.append(job.row)
