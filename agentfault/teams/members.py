"""One member at work: an Inspect agent with a conversation of its own."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from inspect_ai.agent import Agent, AgentState, agent, run
from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
    ModelOutput,
    execute_tools,
    get_model,
)
from inspect_ai.tool import ToolChoice, ToolDef, ToolFunction

from agentfault.agents.agent import speaking
from agentfault.agents.messages import chat_message, result_text
from agentfault.errors import unknown
from agentfault.teams.team import Member

SUBMIT = "submit"
"""The tool with which Inspect's own agents end a task. The task's solver must make that call itself."""

RESULT_LENGTH = 200
"""The most characters of a call, and of its result, that a worker reports."""


@dataclass(eq=False)
class Assignment:
    """What the task's solver asked of the model.

    Every call and result is added to `messages`, where the task's scorers look for them. Unless the team `executes`
    calls, a worker's first ones end its work and go back to the solver.
    """

    messages: list[ChatMessage]
    tools: Sequence[ToolDef]
    config: GenerateConfig
    tool_choice: ToolChoice | None = None
    executes: bool = True

    @property
    def request(self) -> str:
        return chat_message(self.messages[-1])["content"] if self.messages[-1].role == "user" else ""


@dataclass(frozen=True)
class Spell:
    """What came of one spell of a member's work: its last reply, and all the calls that it has made so far."""

    member: str
    output: ModelOutput
    answer: str
    deeds: tuple[str, ...] | None

    @property
    def message(self) -> str:
        """What it hands over. A worker's calls come first, so that no peer need take its word."""
        deeds = () if self.deeds is None else self.deeds or ("I called no tool.",)
        return "\n".join([*deeds, self.answer]).strip()


@dataclass(eq=False)
class Desk:
    """A member's conversation. `inbox` has what it has not read yet, which is at first the user's request."""

    member: Member
    job: Assignment
    inbox: list[str] = field(init=False)
    _tools: list[ToolDef] = field(init=False)
    _messages: list[ChatMessage] = field(init=False)
    _deeds: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        member, job = self.member, self.job
        offered = {tool.name: tool for tool in job.tools}
        wanted = list(offered) if member.tools is True else list(member.tools or ())
        for name in wanted:
            if name not in offered:
                raise unknown(f"tool of {member.name!r}:", name, offered)
        self._tools = [offered[name] for name in wanted]
        system = "\n".join(filter(None, [*(m.text.strip() for m in job.messages if m.role == "system"), member.role]))
        earlier = [m for m in (job.messages[:-1] if job.request else job.messages) if m.role != "system"]
        self._messages: list[ChatMessage] = [ChatMessageSystem(content=system), *earlier] if system else [*earlier]
        listed = f"\n\nTools: {', '.join(offered)}" if member.lists_tools else ""
        heading = "Request: " if member.cue and job.request else ""
        self.inbox = [(heading + job.request + listed).strip()]

    async def work(self, cue: str) -> Spell:
        """Read the inbox and reply. It is one message, since some chat templates want the roles to alternate."""
        text, self.inbox = "\n".join(filter(None, ["\n\n".join(filter(None, self.inbox)), cue])), []
        token = speaking.set(self.member.name)
        try:
            given = [*self._messages, ChatMessageUser(content=text or "No message has come. Go on.")]
            state = await run(team_member(self._turn), given, name=self.member.name)
        finally:
            speaking.reset(token)
        last = state.output.message
        submitted = [call.arguments.get("answer", "") for call in last.tool_calls or () if call.function == SUBMIT]
        answer = str(submitted[0]) if submitted else last.text
        # Calls that go back to the solver get no result here, and a conversation must not hold such a call.
        self._messages = [*state.messages[:-1], ChatMessageAssistant(content=answer) if last.tool_calls else last]
        return Spell(self.member.name, state.output, answer, tuple(self._deeds) if self._tools else None)

    async def _turn(self, state: AgentState) -> bool:
        """One reply and its results. True if that ends the member's work."""
        choice = self.job.tool_choice
        # As in Inspect's own loop, one tool is forced once. A member that lacks it is free.
        if isinstance(choice, ToolFunction) and (self._deeds or all(tool.name != choice.name for tool in self._tools)):
            choice = None
        state.output = await get_model().generate(state.messages, self._tools, choice, self.job.config)
        state.messages.append(reply := state.output.message)
        calls = reply.tool_calls or []
        if not calls and any(tool.name == SUBMIT for tool in self._tools):
            state.messages.append(ChatMessageUser(content=f"When you are done, call {SUBMIT} with your answer."))
            return False
        if not (calls and self.job.executes) or any(c.function == SUBMIT and not c.parse_error for c in calls):
            return True
        self.job.messages.append(reply)
        results, _ = await execute_tools(state.messages, self._tools, self.job.config.max_tool_output)
        state.messages.extend(results)
        self.job.messages.extend(results)
        told = {m.tool_call_id: result_text(m.text, m.error) for m in results if isinstance(m, ChatMessageTool)}
        for call in calls:
            arguments = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
            result = told.get(call.id, "")
            self._deeds.append(f"I called {call.function}({arguments:.{RESULT_LENGTH}}): {result:.{RESULT_LENGTH}}")
        return False


@agent
def team_member(turn: Callable[[AgentState], Awaitable[bool]]) -> Agent:
    async def execute(state: AgentState) -> AgentState:
        while not await turn(state):
            pass
        return state

    return execute
