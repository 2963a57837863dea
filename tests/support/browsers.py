"""Starts Debian's own Chromium and Firefox under Playwright, with their networking turned off."""

import shutil

# Firefox is driven over WebDriver BiDi, which this channel selects, and so needs no patched build.
_OPTIONS = {
    "chromium": {
        "args": [
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
    },
    "firefox": {
        "channel": "moz-firefox",
        "firefox_user_prefs": {
            "network.dns.disabled": True,
            "network.captive-portal-service.enabled": False,
            "network.trr.mode": 5,
            "dom.push.connection.enabled": False,
            "toolkit.telemetry.unified": False,
            "dom.ipc.processPrelaunch.enabled": False,  # spare processes only cost the tests time
            # Its theme can't be set for one page, so it is the browser that tests the dark one.
            "layout.css.prefers-color-scheme.content-override": 0,
        },
    },
}
PROGRAMS = {"chromium": "chromium", "firefox": "firefox-esr"}


def launch(playwright, name):
    """None if that browser is not installed."""
    program = shutil.which(PROGRAMS[name])
    return program and getattr(playwright, name).launch(executable_path=program, **_OPTIONS[name])
