"""Each function takes a stack and returns it as it stands afterwards."""

from dataclasses import replace

from sublet.model.stack import Command, Input, Stack, Step, StepState

# Finished steps that were added by `exec` are kept for their exit codes, up to this many.
_FINISHED_KEPT = 32
_EXEC = "exec-"


def added(stack: Stack, command: Command, standard_input: Input) -> Stack:
    """With one more step, last in the stack, whose name no earlier step has had."""
    numbers = [int(step.name.removeprefix(_EXEC)) for step in stack if not step.is_main]
    finished = [step for step in stack if step.is_over and not step.is_main]
    dropped = {step.name for step in finished[:-_FINISHED_KEPT]}
    new = Step(f"{_EXEC}{max(numbers, default=0) + 1}", command, standard_input)
    return (*(step for step in stack if step.name not in dropped), new)


def starting(stack: Stack) -> Stack:
    return tuple(replace(step, state=StepState.WORKING) for step in stack)


def running(step: Step, *, paused: bool) -> Step:
    return step if step.is_over else replace(step, state=StepState.PAUSED if paused else StepState.UP)


def exited(step: Step, exit_code: int | None) -> Step:
    return replace(step, state=StepState.DOWN if exit_code == 0 else StepState.FAILED, exit_code=exit_code)


def input_closed(stack: Stack, name: str) -> Stack:
    return tuple(
        replace(step, input=Input.CLOSED) if step.name == name and step.input is Input.OPEN else step
        for step in stack
    )


def signalled(stack: Stack, name: str, number: int) -> Stack:
    return tuple(replace(step, signal=number) if step.name == name else step for step in stack)


def rewound(stack: Stack) -> Stack:
    """Ready for another attempt. What `exec` added belonged to the last one, and is not repeated."""
    return tuple(
        replace(step, state=StepState.WAITING, exit_code=None) if step.is_main else _down(step)
        for step in stack
    )


def taken_down(stack: Stack, *, failed: bool) -> Stack:
    """As the lease ends. Environments may hold secrets, so they are erased."""
    steps = tuple(_down(step) for step in stack)
    state = StepState.FAILED if failed else StepState.DOWN
    return tuple(replace(step, state=state) if step.is_main else step for step in steps)


def _down(step: Step) -> Step:
    state = step.state if step.is_over else StepState.DOWN
    return replace(step, state=state, command=replace(step.command, environment={}))
