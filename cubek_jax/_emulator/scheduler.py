"""Starts a grid's clusters as the device has room, and gives their warpgroups turns."""

import math
import random

from cubek_jax._emulator import reports
from cubek_jax._emulator.clocks import STEP_MASK
from cubek_jax._emulator.decoding import Polled
from cubek_jax._emulator.execution import Execution, StepError
from cubek_jax._emulator.faults import KernelFaultError
from cubek_jax._emulator.machine import Block, Cluster, Grid
from cubek_jax._emulator.program import Program

_PATIENCE = 50  # Rounds in which threads only poll, before that counts as a deadlock.


class Scheduler:
    """A cluster runs until it ends or waits for another, so that few are ever in memory."""

    def __init__(
        self, program: Program, grid: Grid, *, resident: int, seed: int, max_instructions: int
    ) -> None:
        self._program, self._grid = program, grid
        self._resident, self._max_instructions = resident, max_instructions
        self._shuffle = random.Random(seed) if seed else None

    def run(self) -> None:
        unstarted = list(reversed(range(math.prod(self._grid.clusters))))
        if self._shuffle:
            self._shuffle.shuffle(unstarted)
        running: list[list[Execution]] = []
        idle_rounds = 0
        while running or unstarted:
            has_progressed = [self._run_cluster(cluster) for cluster in running]
            running = [cluster for cluster in running if cluster]
            if running and any(has_progressed):
                idle_rounds = 0
            elif unstarted and len(running) < self._resident:
                room = min(self._resident - len(running), len(unstarted), max(len(running), 1))
                running += [self._start(unstarted.pop()) for _ in range(room)]
            elif running:
                waiting = [execution for cluster in running for execution in cluster]
                polls = (isinstance(x.waiting, Polled) for each in waiting for x in each.paths)
                idle_rounds += 1
                if idle_rounds > _PATIENCE or not any(polls):
                    raise KernelFaultError(reports.deadlock(waiting, len(unstarted)))
        for stores in self._grid.unfinished_stores:
            stores.land(stores.open_group)

    def _start(self, number: int) -> list[Execution]:
        blocks = Cluster(self._grid, number).blocks
        groups = (group for block in blocks for group in block.warpgroups)
        return [Execution(self._program, group, self._shuffle) for group in groups]

    def _run_cluster(self, executions: list[Execution]) -> bool:
        """Takes out those that end, and returns whether any got anywhere."""
        rounds = 0
        while executions:
            if self._shuffle:
                self._shuffle.shuffle(executions)
            has_progressed = [self._take_turn(execution) for execution in executions]
            executions[:] = [execution for execution in executions if execution.paths]
            if not any(has_progressed):
                break
            rounds += 1
        return rounds > 0

    def _take_turn(self, execution: Execution) -> bool:
        group = execution.group
        try:
            has_progressed = execution.take_turn()
        except StepError as error:
            raise KernelFaultError(reports.broken_rule(execution, error)) from None
        if group.executed > self._max_instructions:
            raise KernelFaultError(reports.endless(execution, self._max_instructions))
        if not execution.paths and not group.block.live_warps():
            self._retire(group.block)
        return has_progressed

    def _retire(self, block: Block) -> None:
        """Its shared memory goes to another block, so nothing may still be using it."""
        grid, clocks = self._grid, block.cluster.clocks
        for barrier in block.mbarriers.values():
            if barrier.copies:
                step = self._program.steps[barrier.last_copy]
                raise KernelFaultError(
                    reports.early_exit(block, step, "a load that nobody awaited")
                )
        for stores in (x for group in block.warpgroups for x in group.bulk_groups.values()):
            if stores.is_reading:
                step = self._program.steps[stores.last_copy]
                raise KernelFaultError(reports.early_exit(block, step, "a store still reading it"))
            grid.unfinished_stores.append(stores)
        first = block.rank * grid.block_warps
        known = clocks.now[first : first + grid.block_warps].max(0)
        for warp, stamp in block.visits.items():
            if stamp > known[warp]:
                step = self._program.steps[stamp & STEP_MASK]
                raise KernelFaultError(reports.early_exit(block, step, "another block reaching in"))
        block.has_exited = True
        if shared := vars(block).pop("shared", None):
            grid.shared_granule = shared.shadow.granule
