def recognises(opened: object) -> bool:
    return False
