from typing import final

from rtcore._signal import Signal

@final
class Completion:
    def ended(self) -> bool: ...
    def fire_at_end(self, signal: Signal) -> None: ...

@final
class Watcher: ...
