from typing import final

@final
class Parameter: ...
