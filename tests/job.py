"""`python job.py RUN [SETTINGS_AS_JSON]`: the hard job in a process of its own."""

import json
import sys
import time
from pathlib import Path

from support import Augmented, hard_job, outcome


def main(run, settings):
    callbacks = []
    if pause_at := settings.pop("pause_at", None):

        def wait_for_signal(trainer):
            if trainer.current_update == pause_at and not Path("go").exists():
                Path(f"waiting-{trainer.rank}").touch()
                while not Path("go").exists():
                    time.sleep(0.01)

        callbacks.append(("pre-step", wait_for_signal))
    trainer = hard_job(run, *callbacks, data=Augmented(settings.pop("examples", 14)), **settings)
    trainer.train()
    Path(f"{run}.{trainer.rank}.json").write_text(json.dumps(outcome(trainer)))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {})
