"""The engine's step: schedule, run, record."""

import logging
import re
import time

from engine.assembly import Assembly
from engine.generation import Generation
from engine.request import STEP_FAILED, GenerationError
from engine.scheduler import Step
from engine.sequence import Sequence
from loaders.errors import LoadError
from loaders.plan import LEAST_STEP

log = logging.getLogger("tierserve")
_OUT_OF_GPU_MEMORY = re.compile("out of memory|CUBLAS_STATUS_ALLOC_FAILED")  # as torch, CUDA and Triton say it
_PATIENCE = 256  # good steps, before a step that ran out of memory may double again


class Stepper:
    """Belongs to the one thread that owns the model."""

    def __init__(self, parts: Assembly) -> None:
        self._parts, self._scheduler = parts, parts.scheduler
        self._full_step = parts.scheduler.max_batch, parts.scheduler.max_tokens
        self._steps_to_regrow = 0
        self.generations: dict[Generation, None] = {}  # oldest first

    def add(self, generation: Generation) -> None:
        self.generations[generation] = None
        self._scheduler.add(generation.sequences[0])

    def remove(self, generation: Generation) -> None:
        if generation in self.generations:
            del self.generations[generation]
            for sequence in generation.sequences:
                keys = self._scheduler.remove(sequence)
                if self._parts.saved:
                    self._parts.saved.note(keys)

    def fail(self, generations: list[Generation], error: Exception) -> None:
        for generation in generations:
            self.remove(generation)
            generation.writer.fail(error)

    def step(self) -> None:
        """Raises only if nothing more can be served."""
        step = self._scheduler.schedule()
        owners = {sequence: generation for generation in self.generations for sequence in generation.sequences}
        active = list(dict.fromkeys(owners[work.sequence] for work in step.works))
        for generation in active:
            generation.writer.started_at = generation.writer.started_at or time.monotonic()
        try:
            self._run(step, owners)
        except Exception as error:
            self._check_files()
            if gpu := self._parts.model.gpu:
                gpu.check_cards()
            if isinstance(error, RuntimeError) and _OUT_OF_GPU_MEMORY.search(str(error)):
                self._shrink(step, owners)
            else:
                self._abandon(active, error)
        else:
            self._regrow()
        for generation in active:
            if generation in self.generations:
                if generation.writer.finished:
                    self.remove(generation)
                    if self._parts.speculator:
                        self._parts.speculator.learn(generation)
                generation.writer.send()

    def rest(self) -> bool:
        """Housekeeping while there are no requests. Returns whether there is more of it."""
        self._check_files()
        cpu, memory = self._parts.model.cpu, self._parts.memory
        busy = bool(cpu and cpu.paged.repack_a_little()) or self._prepare_draft()
        busy = busy or bool(self._parts.saved and self._parts.saved.save_one())
        if memory:
            memory.settle(0, 0, 0)
            busy = busy or memory.warm_a_block()
        return busy

    def save(self) -> None:
        """Before an orderly end."""
        while self._parts.saved and self._parts.saved.save_one():
            pass

    def close(self) -> None:
        for weights in (self._parts.model.held, self._parts.draft and self._parts.draft.weights):
            if weights:
                weights.close()

    def _abandon(self, active: list[Generation], error: Exception) -> None:
        log.error("A step failed: %s", error, exc_info=not isinstance(error, LoadError))
        self._scheduler.discard_computed()
        cause = error if isinstance(error, LoadError) else type(error).__name__
        self.fail([g for g in active if g in self.generations], GenerationError(f"{STEP_FAILED}: {cause}"))

    def _shrink(self, step: Step, owners: dict[Sequence, Generation]) -> None:
        """After a step that ran out of GPU memory. Only a request that does so alone, in a least step, fails."""
        scheduler = self._scheduler
        for work in step.works:
            del work.sequence.tokens[work.stop - work.drafts : work.stop]
        scheduler.discard_computed()
        if len(step.works) == 1 and step.tokens <= LEAST_STEP:
            self.fail(
                [owners[step.works[0].sequence]], GenerationError("The GPU has too little memory for this request")
            )
            return
        scheduler.max_batch, scheduler.max_tokens = max(len(step.works) // 2, 1), max(step.tokens // 2, LEAST_STEP)
        self._steps_to_regrow = _PATIENCE
        log.warning("Out of GPU memory: going on with %d sequences and %d tokens a step", *self._step_limits())

    def _regrow(self) -> None:
        self._steps_to_regrow -= 1
        if self._steps_to_regrow == 0 and self._step_limits() != self._full_step:
            doubled = (min(2 * now, full) for now, full in zip(self._step_limits(), self._full_step, strict=True))
            self._scheduler.max_batch, self._scheduler.max_tokens = doubled
            self._steps_to_regrow = _PATIENCE

    def _step_limits(self) -> tuple[int, int]:
        return self._scheduler.max_batch, self._scheduler.max_tokens

    def _prepare_draft(self) -> bool:
        draft, speculator = self._parts.draft, self._parts.speculator
        if not (draft and speculator) or draft.drafter:
            return False
        if draft.weights.repacked:
            speculator.drafters.append(draft.start(self._parts.sizes))
        return draft.weights.repack_a_little()

    def _run(self, step: Step, owners: dict[Sequence, Generation]) -> None:
        runner, speculator = self._parts.runner, self._parts.speculator
        if runner.cache:  # first, since a source may be among the blocks whose memory is about to be given back
            for source, target in step.copies:
                runner.cache.copy(source, target)
        self._prepare_draft()  # or a server that is never idle would never get one
        if self._parts.memory:
            self._parts.memory.settle(len(step.works), step.tokens, step.rows)
        if speculator:
            speculator.extend(step, owners)
        logits = runner.run(step.works).to(self._parts.drawer.device)
        # After the weights were read and before anything is sent, so that no wrong text leaves. A GPU is still busy.
        self._check_files()

        rows = [
            (work.sequence, position) for work in step.works for position in range(work.stop - work.rows, work.stop)
        ]
        width, address = logits.shape[1], logits.data_ptr()
        results = self._parts.drawer(
            [owners[s].draw(s, position, address + 4 * width * row, width) for row, (s, position) in enumerate(rows)]
        )

        first = 0
        for work in step.works:
            generation, own = owners[work.sequence], slice(first, first + work.rows)
            work.first_row, first = first, first + work.rows
            try:
                if generation in self.generations:
                    generation.record(work, logits, results[own], self._scheduler)
            except GenerationError as error:
                self.fail([generation], error)
        if speculator:
            speculator.review(step)

    def _check_files(self) -> None:
        self._parts.model.held.check_files()
