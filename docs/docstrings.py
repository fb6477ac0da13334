"""For the reference: the arguments of `fit` and `compare` exist only once they are imported."""

import inspect

import griffe


class GeneratedArguments(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_) -> None:
        if not any(decorator.callable_path.endswith(".takes") for decorator in func.decorators):
            return
        imported = griffe.dynamic_import(func.path)
        func.docstring.value = imported.__doc__
        func.parameters = griffe.Parameters()
        for name, parameter in inspect.signature(imported).parameters.items():
            default = None if parameter.default is parameter.empty else repr(parameter.default)
            kind = griffe.ParameterKind[parameter.kind.name.lower()]
            func.parameters.add(griffe.Parameter(name, kind=kind, default=default))
