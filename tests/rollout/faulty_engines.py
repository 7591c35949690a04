"""Engines that a test plugs in with system.engine=module:Class."""

import errno
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch

from reasoning_grpo.config.engine_options import lowered_precisions
from reasoning_grpo.errors import RunFailed
from reasoning_grpo.rollout.transformers.engine import TransformersEngine


class Late(TransformersEngine):
    """From its third sync on, it loads the weights of the sync before."""

    held, syncs = (), 0

    def load_weights(self, weights):
        earlier, self.held = self.held, [(name, tensor.clone()) for name, tensor in weights]
        self.syncs += 1
        super().load_weights(earlier if self.syncs > 2 else self.held)


class SkippingReplies(TransformersEngine):
    """Its sessions leave the keys of a reply blank."""

    def open_session(self, max_lengths):
        session = super().open_session(max_lengths)
        session._prefill_replies = lambda replies: None
        return session


class Deaf(TransformersEngine):
    def load_weights(self, weights):
        deque(weights, maxlen=0)

    def sleep(self):
        pass


class Slow(TransformersEngine):
    def generate(self, requests):
        time.sleep(1)
        return super().generate(requests)


class Oversized(TransformersEngine):
    def generate(self, requests):
        torch.empty(2**50)


class Stuck(TransformersEngine):
    """It hangs the second time that it is given the weights that it had."""

    unchanged = 0

    def load_weights(self, weights):
        before = self.model.model.norm.weight.clone()
        super().load_weights(weights)
        self.unchanged += torch.equal(before, self.model.model.norm.weight)
        if self.unchanged == 2:
            time.sleep(3600)


class Impatient(TransformersEngine):
    """It stops at a token of its own choice."""

    def __init__(self, setup):
        super().__init__(replace(setup, stop_ids=list(range(16))))


class Cold(TransformersEngine):
    """It ignores the temperature."""

    def generate(self, requests):
        return super().generate([replace(request, temperature=0.3) for request in requests])


class Quantised(TransformersEngine):
    def __init__(self, setup):
        super().__init__(setup)
        self.precisions = lowered_precisions(setup.system.engine_options)


class Swapping(TransformersEngine):
    def load_weights(self, weights):
        swap = {"experts.0.": "experts.1.", "experts.1.": "experts.0."}
        super().load_weights(
            (re.sub(r"experts\.[01]\.", lambda found: swap[found[0]], name), one) for name, one in weights
        )


class Quietly:
    """As a vendor's engine may, it does not say what it loaded."""

    def __init__(self, setup):
        inner = self.kind(setup)
        self.name, self.generate, self.load_weights = inner.name, inner.generate, inner.load_weights
        self.sleep, self.close = inner.sleep, inner.close


class QuietlyLate(Quietly):
    kind = Late


class QuietlyDeaf(Quietly):
    kind = Deaf


class Hanging(TransformersEngine):
    """It hangs once training is under way."""

    calls = 0

    def generate(self, requests):
        self.calls += 1
        if self.calls > 4:
            self.wait_for_ever()
        return super().generate(requests)

    def wait_for_ever(self):
        threading.Event().wait()


class Stalling(TransformersEngine):
    """It waits for ever in the weight sync of step 4, so that a test can kill its run at a known point."""

    version = -1

    def load_weights(self, weights):
        self.version += 1
        if self.version == 4:
            threading.Event().wait()
        super().load_weights(weights)


class Plodding(TransformersEngine):
    """Its start takes long in each of the ways that are healthy, each for longer than the watchdog waits."""

    def __init__(self, setup):
        super().__init__(setup)
        if os.environ["LOCAL_RANK"] == "1":
            compiler = "import time\nend = time.time() + 7\nwhile time.time() < end: pass"
            subprocess.run([sys.executable, "-c", compiler], check=True)
            for _ in range(70):  # as an engine that waits for its device at every token
                self.nap()
            for _ in range(70):
                setup.still_working()
                time.sleep(0.1)

    def nap(self):
        time.sleep(0.1)


class Refused(TransformersEngine):
    def generate(self, requests):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")


class OwnFailure(RunFailed):
    def __init__(self):
        super().__init__("The vendor's own words.")


class Failing(TransformersEngine):
    def generate(self, requests):
        raise OwnFailure


class Truncating(TransformersEngine):
    """It never gives one of the upper half of the ids, and reports the log-probs of the whole vocabulary."""

    def generate(self, requests):
        answers = super().generate(requests)
        unwanted = [n for n, one in enumerate(answers) if one.token_ids[0] > 128 and requests[n].temperature]
        again = [replace(requests[n], seed=requests[n].seed + 10**6) for n in unwanted]
        for n, answer in zip(unwanted, self.generate(again) if again else [], strict=True):
            answers[n] = answer
        return answers


class SeededByPlace(TransformersEngine):
    def generate(self, requests):
        return super().generate([replace(request, seed=place) for place, request in enumerate(requests)])


class OneStop(TransformersEngine):
    def __init__(self, setup):
        super().__init__(replace(setup, stop_ids=setup.stop_ids[:1]))


class NeverGreedy(TransformersEngine):
    def generate(self, requests):
        return super().generate([replace(request, temperature=request.temperature or 1.0) for request in requests])


class Forgetful(TransformersEngine):
    """Sleep wipes a buffer that no sync brings back."""

    def sleep(self):
        self.model.model.rotary_emb.inv_freq.zero_()
        self._decoder._sin = torch.zeros_like(self._decoder._sin)  # the table that was made from it


class Talkative(TransformersEngine):
    """It prints its options in every way, and after the first step fails with them in its message."""

    calls = 0

    def __init__(self, setup):
        super().__init__(setup)
        self.options = setup.system.engine_options
        Path(self.options["report_to"]).write_text(json.dumps(self.options))
        print(self.options, flush=True)
        for character in self.options["api_key"]:  # as native code might
            os.write(2, character.encode())
            time.sleep(0.005)

    def load_weights(self, weights):
        self.calls += 1
        if self.calls > 2:
            raise ConnectionError(f"{self.options['url']} refused {self.options['api_key']}")
        super().load_weights(weights)
