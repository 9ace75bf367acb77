"""A Griffe extension for the API reference: show each object as it is after import.

The export lists and the components' signatures are only completed then.
"""

import inspect
from contextlib import suppress

import griffe

OPTIONS = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}


class RuntimeDocs(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for module in (pkg, pkg["metrics"], pkg["parts"], pkg["models"]):
            runtime = griffe.dynamic_import(module.path)
            module.exports = [
                n for n in runtime.__all__ if not inspect.ismodule(getattr(runtime, n))
            ]
            for name in module.exports:
                update(module[name], getattr(runtime, name))


def update(member, runtime):
    member = member.final_target if member.is_alias else member
    if callable(runtime) and runtime.__doc__:
        member.docstring = griffe.Docstring(
            inspect.getdoc(runtime), parent=member, parser="google", parser_options=OPTIONS
        )
    if member.is_class:
        for name, method in member.members.copy().items():
            if (
                not method.is_alias
                and method.docstring
                and method.docstring.value.startswith("Internal")
            ):
                member.del_member(name)
        for name, method in member.all_members.items():
            if not name.startswith("_") and inspect.isroutine(getattr(runtime, name, None)):
                with suppress(griffe.AliasResolutionError):  # inherited from another package
                    update(method, getattr(runtime, name))
    elif member.is_function:
        member.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    p.name,
                    kind=griffe.ParameterKind(p.kind.description),
                    default=None if p.default is p.empty else repr(p.default),
                )
                for p in inspect.signature(runtime).parameters.values()
            )
        )
