"""An engine that is a server with vLLM's HTTP API. New weights reach it through a folder that both can read.

CUDA_VISIBLE_DEVICES=1 VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 \\
    --logprobs-mode processed_logprobs --generation-config vllm
CUDA_VISIBLE_DEVICES=0 PYTHONPATH=. ./run_and_time.sh gsm8k \\
    system.engine=examples.server_engine:ServerEngine system.engine_devices=1 \\
    system.engine_options.url=http://127.0.0.1:8000 system.engine_options.folder=/shared/weights

The server takes most of its GPU's memory, so the trainer needs another GPU.
In that mode anyone who reaches the server can control it, so keep it on loopback or on a private network.
If it needs a key, add system.engine_options.api_key=env:VLLM_API_KEY. The run then records only the variable's name.
"""

import json
import tempfile
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

import torch.distributed as dist
from pydantic import BaseModel, HttpUrl, PositiveFloat, SecretStr, ValidationError
from safetensors.torch import save_file

from reasoning_grpo.errors import BadInput, RunFailed
from reasoning_grpo.models.weights import WeightStream, buckets
from reasoning_grpo.records import Completion, Request
from reasoning_grpo.rollout.engine import EngineSetup

FILE_BYTES = 2**30


class Options(BaseModel, extra="forbid"):
    url: HttpUrl
    folder: Path
    seconds: PositiveFloat = 1200  # for the reply to one request
    api_key: SecretStr | None = None


class ServerEngine:
    """Each rollout worker sends its own requests. Rank 0 also sends the weights."""

    name = "vllm server"

    def __init__(self, setup: EngineSetup) -> None:
        try:
            self._options = Options(**setup.system.engine_options)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"system.engine_options.{first['loc'][0]}: {first['msg']}."
            raise BadInput(cause, "This engine takes url, folder, seconds and api_key.") from error
        if not setup.system.engine_devices:
            raise BadInput("The server's devices must be counted.", "Give their number in system.engine_devices.")
        self._setup = setup
        self._senders = ThreadPoolExecutor(setup.system.engine_sequences)
        if dist.get_rank() == 0 and not setup.starts_blank:
            self._reload(setup.model_folder)  # it may still hold an earlier run's weights
        dist.barrier()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        bodies = [
            {
                "prompt": request.prompt_ids,
                "seed": request.seed,
                "temperature": request.temperature,
                "max_tokens": request.max_new_tokens,
                "stop_token_ids": self._setup.stop_ids,
                "ignore_eos": True,  # only our stop ids end a completion
                "logprobs": 0,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }
            for request in requests
        ]
        replies = self._post_all("v1/completions", bodies)
        try:
            return [
                Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"] == "stop")
                for choice in (reply["choices"][0] for reply in replies)
            ]
        except (LookupError, TypeError) as error:
            raise RunFailed(f"The server at {self._options.url} gave no token ids or no log-probs.") from error

    def load_weights(self, weights: WeightStream) -> None:
        dist.barrier()  # no rank is still generating
        if dist.get_rank() == 0:
            self._options.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._options.folder) as folder:
                copies = ((name, tensor.to("cpu", copy=True)) for name, tensor in weights)
                for number, bucket in enumerate(buckets(copies, FILE_BYTES)):
                    save_file(dict(bucket), f"{folder}/model-{number}.safetensors")
                self._reload(Path(folder))
        deque(weights, maxlen=0)  # every rank must take the whole stream
        dist.barrier()

    def sleep(self) -> None:
        """The server has devices of its own."""

    def close(self) -> None:
        self._senders.shutdown()

    def _reload(self, folder: Path) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.absolute())}}
        self._post_all("collective_rpc", [reload])
        if self._post_all("reset_prefix_cache", [{}]) != [{"success": True}]:
            raise RunFailed("The server could not reset its prefix cache.", "Check that no other client uses it.")

    def _post_all(self, path: str, bodies: Sequence[dict[str, Any]]) -> list[Any]:
        futures = [self._senders.submit(self._post, path, body) for body in bodies]
        try:
            pending = set(futures)
            while pending:
                self._setup.still_working()  # each request has a time limit of its own
                done, pending = wait(pending, timeout=1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        """Send one request. A retry would hide a fault, and its time would be measured as the engine's."""
        url, seconds = f"{str(self._options.url).rstrip('/')}/{path}", self._options.seconds
        request = HttpRequest(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if key := self._options.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {key.get_secret_value()}")
        try:
            with urlopen(request, timeout=seconds) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            fix = "Start it with VLLM_SERVER_DEV_MODE=1." if error.code == 404 else "Its own log says more."
            raise RunFailed(f"{url} answered with status {error.code}: {error.read(300)!r}.", fix) from error
        except TimeoutError as error:
            raise RunFailed(f"{url} gave no reply in {seconds:g} s.", "Raise system.engine_options.seconds.") from error
        except (OSError, HTTPException, ValueError) as error:
            raise RunFailed(f"{url} failed: {error}.", "Check that the server is up, and its address.") from error
