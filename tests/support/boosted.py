"""A program that is killed while its GPUs are boosted."""

import signal

from command import start

from ntp_ext.power import restore

BOOST_AND_WAIT = """
import sys, time, ntp_ext
power = ntp_ext.PowerController()
power.assign([range(7)], [1.5])
power.wait()
print("boosted", "torch" in sys.modules, flush=True)
time.sleep(int(sys.argv[1]))
"""


def kill_while_boosted(gpus):
    with start("-c", BOOST_AND_WAIT, 600) as running:
        running.await_output("boosted False")
        assert "still running" in restore().left[0]
        running.process.send_signal(signal.SIGKILL)
        running.finish()
    assert gpus.limits == [542] * 7 + [200]
