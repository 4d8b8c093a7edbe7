def row(prompt="Q:", chosen=" yes", rejected=" no", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def turn(role, content):
    return {"role": role, "content": content}


def lines(origins):
    return [origin["number"] for origin in origins]


def counts(findings):
    return {finding["reason"]: finding["count"] for finding in findings}
