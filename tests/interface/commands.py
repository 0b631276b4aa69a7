"""The facts of a command line, from click's own description of it."""

import click

from tests.interface.facts import ANY, INSIDE, Fact, choice


def walk(command, words=()):
    """The command and all below it, each with the words that lead to it."""
    yield words, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if not (inner := command.get_command(context, name)).hidden:
                yield from walk(inner, (*words, name))


def of_commands(top):
    facts = {}
    for words, command in walk(top):
        facts[name := INSIDE.join((top.name, *words))] = Fact()
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for number, argument in enumerate(arguments, 1):
            facts[f"{name}{INSIDE}argument {number}"] = _of_parameter(argument)
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                variables = [f"${option.envvar}"] if option.envvar else []
                for spelling in (*option.opts, *option.secondary_opts, *variables):
                    facts[f"{name}{INSIDE}{spelling}"] = _of_parameter(option, spelling)
    return facts


def _of_parameter(parameter, spelling=None):
    kind, default = parameter.type, parameter.to_info_dict()["default"]
    is_flag = getattr(parameter, "is_flag", False)
    if isinstance(kind, click.Choice):
        types = sorted(choice(str(each)) for each in kind.choices)
    else:
        types = [ANY if kind is click.STRING else kind.name.removesuffix(" range")]
    bounds = {
        side: {types[0]: bound}
        for side, key in (("least", "min"), ("most", "max"))
        if (bound := getattr(kind, key, None)) is not None
    }
    fixed = {"form": "flag" if is_flag else "value"}
    if not is_flag and isinstance(default, str | int | float):
        fixed["default"] = default
    return Fact(
        is_input=True,
        # Another spelling of an option that was required asks nothing new.
        is_required=parameter.required and spelling in (None, max(parameter.opts, key=len)),
        types=[] if is_flag else types,
        rules=[] if parameter.multiple or parameter.nargs == -1 else ["only one"],
        fixed=fixed,
        **bounds,
    )
