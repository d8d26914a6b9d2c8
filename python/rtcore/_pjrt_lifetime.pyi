from typing import final

@final
class Handle: ...
