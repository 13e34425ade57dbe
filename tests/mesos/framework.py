"""A framework on mesoshttp that launches `count` tasks as fast as it is offered room, and prints what it hears."""

import json
import os
import sys
import uuid

from mesoshttp.client import MesosClient

settings = json.loads(sys.argv[1])
left = settings["count"]


def offered(offers):
    global left
    for offer in offers:
        room = {it["name"]: it["scalar"]["value"] for it in offer.get_offer()["resources"]}
        tasks = [
            {
                "name": "worker",
                "task_id": {"value": uuid.uuid4().hex},
                "agent_id": offer.get_offer()["agent_id"],
                "resources": [
                    {"name": "cpus", "type": "SCALAR", "scalar": {"value": 1}},
                    {"name": "mem", "type": "SCALAR", "scalar": {"value": 32}},
                ],
                "command": {"value": settings["command"]},
            }
            for _ in range(min(left, int(room["cpus"])))
        ]
        left -= len(tasks)
        offer.accept(tasks) if tasks else offer.decline()


def say(**what):
    print(json.dumps(what), flush=True)


MesosClient.WAIT_TIME = 0.2
client = MesosClient([settings["url"]], settings.get("id"), settings["name"], max_reconnect=1000)
client.requests_auth = ("anyone", os.environ["TOKEN"])
client.set_failover_timeout(settings.get("failover", 0))
client.on(MesosClient.SUBSCRIBED, lambda driver: say(subscribed=driver.frameworkId))
client.on(MesosClient.UPDATE, lambda update: say(**update["status"]))
client.on(MesosClient.OFFERS, offered)
client.register()
