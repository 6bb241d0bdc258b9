"""Executors that stand in front of real ones, with the protocol's methods and no others."""

from fedexec.executors import FederatingExecutor


class Forwarding:
    def __init__(self, inner=None):
        self.inner = inner or FederatingExecutor()

    def create_value(self, value):
        return self.inner.create_value(value)

    def create_struct(self, elements):
        return self.inner.create_struct(elements)

    def create_selection(self, source, index):
        return self.inner.create_selection(source, index)

    def create_call(self, function, argument):
        return self.inner.create_call(function, argument)

    def wait(self, value_id):
        return self.inner.wait(value_id)

    def materialize(self, value_id):
        return self.inner.materialize(value_id)

    def dispose(self, value_id):
        return self.inner.dispose(value_id)


class Recording(Forwarding):
    """Keeps each call as `(function, arguments)`, and each value fetched."""

    def __init__(self, inner=None):
        super().__init__(inner)
        self.calls, self.fetched, self._values = [], [], {}

    def _note(self, value_id, value):
        self._values[value_id.key] = value
        return value_id

    def create_value(self, value):
        return self._note(super().create_value(value), value)

    def create_struct(self, elements):
        return self._note(super().create_struct(elements), tuple(self._values.get(e.key) for e in elements))

    def create_call(self, function, argument):
        self.calls.append((self._values[function.key], self._values[argument.key]))
        return self._note(super().create_call(function, argument), f"call {len(self.calls) - 1}")

    def materialize(self, value_id):
        self.fetched.append(super().materialize(value_id))
        return self.fetched[-1]


class Hooked(Forwarding):
    """Passes what it fetches through `hook`."""

    def __init__(self, hook):
        super().__init__()
        self._hook = hook

    def materialize(self, value_id):
        return self._hook(super().materialize(value_id))
