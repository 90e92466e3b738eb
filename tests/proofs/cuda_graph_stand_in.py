"""CUDA graphs for the CPU: under capture an operator is recorded, and does not run until replay."""

from torch.utils._python_dispatch import TorchDispatchMode


class Graph(TorchDispatchMode):
    """Takes views, and operators that write into tensors which exist before the capture."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        if not operator._schema.is_mutable:
            raise NotImplementedError(f"{operator} allocates under capture")
        self.launches.append(lambda: operator(*args, **kwargs))
        return kwargs.get("out", args[0])

    def replay(self) -> None:
        for launch in self.launches:
            launch()


def install(monkeypatch) -> None:
    monkeypatch.setattr("torch.cuda.CUDAGraph", Graph)
    monkeypatch.setattr("torch.cuda.graph", lambda graph, *_, **__: graph)
    monkeypatch.setattr("torch.cuda.graph_pool_handle", lambda: None)
