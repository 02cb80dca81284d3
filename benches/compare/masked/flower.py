"""One round of Flower's SecAgg+, with its server and all its clients in this process.

The messages are only copied, so Flower pays nothing for a network or for gRPC.
"""

import copy
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.task_identity import TaskIdentity


def new_context(node: int) -> Context:
    return Context(1, node, {}, RecordDict(), {})


class Site(NumPyClient):
    def __init__(self, values: Any) -> None:
        self.values = values

    def fit(self, parameters: Any, config: Any) -> Any:
        return [self.values], 100, {}


class Grid:
    """Has each client answer its message at once."""

    def __init__(self, inputs: dict[int, Any]) -> None:
        def client_fn(context: Context) -> Any:
            return Site(inputs[context.node_id]).to_client()

        self.app = ClientApp(client_fn=client_fn, mods=[secaggplus_mod])
        self.contexts = {node: new_context(node) for node in inputs}

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        # A client changes its message, and the server gives several clients the same content.
        return [
            self.app(copy.deepcopy(it), self.contexts[it.metadata.dst_node_id])
            for it in messages
        ]


def processor_seconds(parties: int, length: int) -> float:
    """The processor time of one average, in which every client masks with every other."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    random = np.random.default_rng(0)
    inputs = {
        2 + it: random.uniform(-1, 1, length).astype(np.float32)
        for it in range(parties)
    }
    grid: Any = Grid(inputs)
    server = LegacyContext(new_context(1))
    for node in inputs:
        server.client_manager.register(GridClientProxy(node, grid, 1))
    server.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    server.state[MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(
        ndarrays_to_parameters([np.zeros(1)]), True
    )
    workflow = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=2)

    start = time.process_time()
    workflow(grid, server)
    seconds = time.process_time() - start
    [average] = server.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    assert np.allclose(average, np.mean([*inputs.values()], axis=0), atol=1e-3)
    return seconds
